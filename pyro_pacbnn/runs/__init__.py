"""The run folder: write it, resume it, verify it and predict from it."""
