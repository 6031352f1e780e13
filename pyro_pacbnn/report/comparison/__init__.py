"""`compare`: several priors, guides or models, side by side."""
