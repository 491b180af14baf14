"""What recognition finds. Each result also says for which calls it was shown to hold."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .facts import Facts
from .facts import Path as Path

DtypePairs = tuple[tuple[torch.dtype, torch.dtype], ...]
ANY_RANK = 1 << 16


RAISED = threading.local()  # The `latest` refusal's class and reason, which no `except` can hide.


class Refusal(BaseException):
    """Ends a recognition with its reason. It passes through the examined code's `except Exception`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        RAISED.latest = type(self), reason


@dataclass(frozen=True)
class Unrecognized:
    reason: str


@dataclass(frozen=True, kw_only=True)
class _Conditional:
    # All that steered the traced code. The formula holds while these do.
    facts: Facts | None = None
    # Whether a setting is a callable, which torch.compile cannot be relied on to compare.
    has_callable_facts: bool = False


@dataclass(frozen=True, kw_only=True)
class Formula(_Conditional):
    """What a layer of one input computes."""

    kind: str
    # The one torch function that the layer calls, if that is all it does.
    single_call: str | None = None
    # Whether a GPU's autocast makes the layer return fp32 for half-precision input.
    widens: bool = False
    # Whether its result has its input's order in memory, as that of element-wise steps does.
    follows_strides: bool = False


@dataclass(frozen=True, kw_only=True)
class Activation(Formula):
    """`operator` is a name in `ops`."""

    kind: str = "activation"
    operator: str
    dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True, kw_only=True)
class Norm(Formula):
    """An RMS norm or a layer norm. `weight` and `bias` are attribute names; a `width` of None is any."""

    width: int | None
    weight: str | None = None
    bias: str | None = None
    eps: float | Path
    offset: float = 0.0
    # The (input, parameter) dtypes that were confirmed, and those among them that round as "gemma".
    dtypes: DtypePairs = ()
    rounds_once: DtypePairs = ()
    # Code that can tell its input's rank is known only for the ranks that were traced.
    highest_rank: int = ANY_RANK


@dataclass(frozen=True, kw_only=True)
class ComposedNorm(Norm):
    """An RMS norm with a gate, or of each `group` elements of a row, which takes several operators."""

    kind: str = "composed_norm"
    group: int | None = None
    gate: str | None = None  # The name of the forward's second parameter.
    activation: str = ""  # "silu" or "sigmoid".
    gates_input: bool = False  # Whether the gate comes before the norm.
    # The result's dtype for each confirmed (input, weight) and (input, weight, gate).
    results: Mapping[tuple[torch.dtype, ...], torch.dtype] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Formula):
    """torch's group norm. `weight` and `bias` are attribute names."""

    kind: str = "group_norm"
    single_call: str | None = "group_norm"
    groups: int
    weight: str | None
    bias: str | None
    eps: float


@dataclass(frozen=True, kw_only=True)
class Gate(Formula):
    """The gated activation between an expert's two GEMMs. `operator` is a name in `ops`."""

    kind: str = "gate"
    operator: str
    options: Mapping[str, float]
    # The submodules that it calls, and the operator that each of them was found to compute.
    activations: tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Experts(Formula):
    """A layer of routed experts. `tensors` names its two weights, and then their biases if it has any."""

    kind: str = "experts"
    tensors: tuple[str, ...]
    gated: bool
    transposed: bool
    # The function behind the module's gate, and what it computes if that is known.
    method: Callable[..., Any] | None
    gate: Gate | None = None
    # The values of the config's `experts_implementation` under which the module computes this.
    implementations: tuple[str | None, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Rope(_Conditional):
    """A function of `rotated` tensors and two tables. The defaults describe the operator itself."""

    rotated: int = 2
    interleaved: bool = False
    # Whether it accepts tables narrower than the heads, and whether it then turns their last elements.
    partial: bool = False
    trailing: bool = False
    # What the tables have an entry for: "elements", "pairs", pairs in their "first half", or pairs at
    # "alternating" places: even ones in cos and odd ones in sin.
    tables: str = "elements"
    # How the two tables arrive: "apart", as one "pair", or as the parts of one "complex" tensor.
    packing: str = "apart"
    sin_first: bool = False
    backwards: bool = False
    # Whether it takes neighbours as pairs, and returns them as halves.
    separates: bool = False
    # Whether its results always have their inputs' dtype, and whether they are always contiguous.
    keeps_dtype: bool = False
    contiguous: bool = False
    # The confirmed (dimensions of q, unsqueeze_dim) and (q, cos) dtypes.
    layouts: tuple[tuple[int, int], ...] = ()
    dtypes: DtypePairs = ()
    # Besides, (unsqueeze_dim, rank) of tables with no batch or with an axis for heads.
    table_forms: tuple[tuple[int, int], ...] = ()

    def is_standard(self) -> bool:
        """Whether the tensors mean what they mean to the operator."""
        return (
            self.rotated == 2
            and self.tables == "elements"
            and self.packing == "apart"
            and not (self.sin_first or self.backwards or self.separates or self.trailing or self.table_forms)
        )
