"""The bounds of "PAC-Bayesian Neural Network Bounds": its estimates, and its logistic bound."""
