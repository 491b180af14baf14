"""torch's flash attention over `cu_seqlens`, and the settings that transformers keeps private."""

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from . import private, probe

# It has a backward. Its public wrapper changes with each release, and 2.9 has none. Without it, SDPA runs.
flash_forward: Any = private("torch:ops.aten._flash_attention_forward.default", None)
flash_backward: Any = private("torch:ops.aten._flash_attention_backward.default", None)
HAS_FLASH = flash_forward is not None and flash_backward is not None

# SDPA's own kernel, which also returns the logsumexp. Without it, backward runs SDPA's forward again.
_CPU_FLASH = "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu"
cpu_flash_forward: Any = private(f"{_CPU_FLASH}.default", None)
cpu_flash_backward: Any = private(f"{_CPU_FLASH}_backward.default", None)
HAS_CPU_FLASH = cpu_flash_forward is not None and cpu_flash_backward is not None

_KNOWN = probe("transformers:PreTrainedConfig._attn_implementation", lambda: None)  # Only a test can tell.
IMPLEMENTATION = "_attn_implementation"


def attention_implementation(config: object) -> str | None:
    return getattr(config, IMPLEMENTATION, None) if _KNOWN else None


def checkpoints_reentrantly(layer: Any) -> bool:
    """Of a layer of transformers. If that cannot be told, it does."""
    if not (layer.training and vars(layer).get("gradient_checkpointing")):
        return False
    options = getattr(getattr(layer, "_gradient_checkpointing_func", None), "keywords", {})
    return options.get("use_reentrant") is not False


def checkpoint_without_reentry(layer: Any) -> None:
    """So that `torch.autograd.grad` can pass through a layer of transformers."""
    if _KNOWN and "_gradient_checkpointing_func" in vars(layer):
        layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
