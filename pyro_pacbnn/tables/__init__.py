"""Users' files: `read` settles how one is written, and `encode` what its columns mean."""
