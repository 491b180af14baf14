"""The microscaling formats of the Open Compute Project."""
