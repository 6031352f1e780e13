"""Watching a certificate's claims on rows that are labelled after deployment."""
