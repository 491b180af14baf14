"""Replacing a model's layers: a name leads, through a mapping by device and mode, to a kernel layer."""

from .migration import serve_old_names
from .stored import unpickle

serve_old_names()
