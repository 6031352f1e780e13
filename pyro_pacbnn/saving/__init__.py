"""A certificate with its function, written without a pickle and opened again."""
