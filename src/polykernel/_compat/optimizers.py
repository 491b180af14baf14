"""Round an optimizer's step: torch's hooks, FSDP1's parameters, and the loop of transformers' Trainer."""

from typing import Any

from . import PUBLIC_ONLY, private

LOOPS = "_inner_training_loop", "_run_epoch"
CLIP, NORM = "_clip_grad_norm", "_get_grad_norm"
_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
_GLOBAL_HOOKS: list[object] = [
    private(f"torch.optim.optimizer:_global_optimizer_{when}_hooks", True) for when in ("pre", "post")
]


def has_step_hooks(optimizer: object) -> bool:
    """If that cannot be told, it has."""
    return any(_GLOBAL_HOOKS) or any(getattr(optimizer, name, True) for name in _HOOKS)


def is_flat_shard(parameter: object) -> bool:
    """Whether it is FSDP1's, and so a plain tensor that holds only this rank's part."""
    return hasattr(parameter, "_fsdp_flattened")


def clips_by_its_methods(trainer: Any) -> bool:
    """Whether its loop gets the norm from CLIP, or else from NORM."""
    names = getattr(getattr(getattr(trainer, LOOPS[-1], None), "__code__", None), "co_names", ())
    return not PUBLIC_ONLY and {CLIP, NORM, "on_pre_optimizer_step"} <= {*names}
