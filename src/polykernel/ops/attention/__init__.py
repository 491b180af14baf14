"""Attention within the documents of a packed batch."""
