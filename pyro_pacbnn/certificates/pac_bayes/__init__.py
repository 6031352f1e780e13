"""Proofs about a posterior that has learned from the counted examples, and pays for that."""
