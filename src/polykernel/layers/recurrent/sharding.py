"""Packed batches in a sharded model. Ranks differ in their documents, but must gather weights in step."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._compat.parallel import FSDP_MANAGED, is_partitioned
from .stand_ins import LINEAR_ATTENTION

GATHERS = "ZeRO-3 or FSDP gathers weights for each call inside it"
_STAYS = f"a packed batch ran as in the untouched model, since {GATHERS}"
_FSDP = "torch.distributed.fsdp"


def if_separable(decoder: nn.Module, bounds: Tensor | None) -> Tensor | None:
    """The bounds, unless ranks would wait for each other in one of the decoder's mixers."""
    if bounds is None or is_compiling():
        return bounds
    from ..binding import follow_fsdp  # They import this package.
    from ..record import Outcome, record_of

    for module in decoder.modules():
        if (record := record_of(module)) is None or not isinstance(record.recipe, tuple):
            continue
        if vars(module).get(FSDP_MANAGED) and module is not decoder:
            follow_fsdp(module)  # Or a layer would not hand the bounds to its mixer.
        if _runs_by_document(module, record.recipe) and gathers_inside(module):
            if (outcome := Outcome(LINEAR_ATTENTION, False, _STAYS)) not in record.outcomes:
                record.outcomes = [*record.outcomes, outcome]  # Copies of the model share the list.
            bounds = None
    return bounds


def gathers_inside(mixer: nn.Module) -> bool:
    """Its own weights are gathered outside its forward, and so only once."""
    parts = (each for child in mixer.children() for each in child.modules())
    return any(_is_unit(each) or any(map(is_partitioned, each.parameters(recurse=False))) for each in parts)


def _is_unit(module: nn.Module) -> bool:
    return any(cls.__module__.startswith(_FSDP) for cls in type(module).__mro__)


def _runs_by_document(module: nn.Module, recipe: tuple[Any, ...]) -> bool:
    """Whether it is a mixer whose recurrences are not all ours, or whose convolution ours will refuse."""
    options = (getattr(getattr(step, "decorate", None), "keywords", {}) for step in recipe)
    convolutions = (each for each in module.modules() if isinstance(each, nn.Conv1d))
    return any(
        each["kinds"] is None or any(x.dilation != (1,) or x.groups != x.out_channels for x in convolutions)
        for each in options
        if "kinds" in each
    )
