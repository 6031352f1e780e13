"""Proven bounds: `certify`, what it checks and measures, and `verify`."""
