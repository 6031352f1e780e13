"""scikit-learn estimators that end in a certificate: around our network, or around any other."""
