"""Replacing operations that sit inside a forward: patterns over its def-use graph, for one instance."""

from .engine import examine_forward, rewritten_forward
from .fusion import Finding, Fusion, Wrapper
from .rules import MAPPED_RULES
