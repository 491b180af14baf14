"""The large layers in which no kernel was even a candidate. Their weights stand for their share of a step."""

from collections import Counter
from collections.abc import Mapping

from torch import nn

from .._compat.modules import own_parameters
from .record import Record

KIND = "other"
_LARGE = 0.1
_OF_PARTS = "activation", "group_norm", "experts"


def unserved(model: nn.Module, records: Mapping[nn.Module, Record]) -> dict[nn.Module, str]:
    """With the reason for each one's entry."""
    total = sum(sum(_own_matrices(module)) for module in model.modules())
    sizes, found = Counter[type](), list[nn.Module]()
    for module in model.modules():
        children = (_own_matrices(getattr(child, "base_layer", child)) for child in module.children())
        # A module with one matrix is a GEMM or a convolution, and counts for its parent.
        matrices = [*_own_matrices(module), *(each[0] for each in children if len(each) == 1)]
        if len(matrices) > 1 and module is not model and not _is_served(module, records):
            sizes[type(module)] += sum(matrices)
            found.append(module)
    return {
        each: f"there is no kernel for {type(each).__name__}, which holds {share:.0%} of the weights"
        for each in found
        if (share := sizes[type(each)] / max(total, 1)) >= _LARGE
    }


def _own_matrices(module: nn.Module) -> list[int]:
    weights = () if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) else own_parameters(module).values()
    return [x.numel() for x in weights if x is not None and not nn.parameter.is_lazy(x) and x.dim() > 1]


def _is_served(module: nn.Module, records: Mapping[nn.Module, Record]) -> bool:
    """By an entry of its own, by torch, or by those of its parts."""
    is_torchs = type(module).__module__.startswith("torch.")
    if is_torchs or (module in records and records[module].outcomes):
        return True
    inner = (records[child].outcomes for child in module.children() if child in records)
    return any(each.kind in _OF_PARTS for outcomes in inner for each in outcomes)
