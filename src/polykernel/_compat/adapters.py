"""The switches of PEFT's layers."""

from typing import Any


def adapters_switched_on(names: list[str]) -> dict[str, Any]:
    """A layer's attributes. Under other names, the check by numbers fails and PEFT's own code runs."""
    return {"_active_adapter": names, "_disable_adapters": False, "merged_adapters": []}
