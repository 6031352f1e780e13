"""Examples, their split, and the named data sets."""
