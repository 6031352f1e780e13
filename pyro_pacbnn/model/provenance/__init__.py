"""What a model has learned, from which examples, and what of that the KL does not pay for."""
