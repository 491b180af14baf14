"""Linear layers with adapters or quantised weights."""
