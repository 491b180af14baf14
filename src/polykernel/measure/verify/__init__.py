"""The catalogue's samples against float64, on the user's own hardware."""

from .run import Verification, verify

__all__ = ["Verification", "verify"]
