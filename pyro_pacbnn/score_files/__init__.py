"""Certify another system from a file of its scores: a folder without a model of ours."""
