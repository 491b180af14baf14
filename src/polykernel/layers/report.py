"""What was replaced in a model, what was skipped, and why."""

from dataclasses import astuple, dataclass

from torch import nn

from ..recognize import Activation, Experts, Formula, Norm, facts_hold
from ..runtime import KERNEL_DTYPES, Choice, choose_backend
from .experts import obstacle
from .kernelize import require_module
from .mxfp4 import PackedExperts
from .placement import Placement, placements
from .record import Outcome, Record, record_of


@dataclass(frozen=True)
class Entry:
    """`backend` is "triton", "cpu", "sycl" or "reference"; "mapping" for a user's kernel layer.

    It is "none" where `use_backend` forces one that cannot run the layer, and empty if that was skipped.
    """

    path: str
    kind: str
    backend: str
    reason: str


@dataclass(frozen=True)
class Report:
    replaced: list[Entry]
    skipped: list[Entry]

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("status", "path", "kind", "backend", "reason")]
        for status, entries in (("replaced", self.replaced), ("skipped", self.skipped)):
            rows += [(status, entry.path or "(model)", *astuple(entry)[1:]) for entry in entries]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"{len(self.replaced)} replaced, {len(self.skipped)} skipped"])


def report(model: nn.Module) -> Report:
    """The state of the model's layers now, on the device and in the dtype that they now have."""
    require_module(model)
    places = placements(model)
    records = {module: record for module in places if (record := record_of(module))}
    notes: dict[nn.Module | None, dict[str, None]] = {}
    for module, record in records.items():
        for name, note in record.notes if not (record.recipe and lapse_of(module, record)) else ():
            notes.setdefault(module._modules.get(name), {})[note] = None
    result = Report([], [])
    for path, module in model.named_modules():
        if isinstance(module, PackedExperts):
            choice = _choose(Outcome("experts", True), None, places[module])
            reason = "; ".join(filter(None, ("its weights stay in MXFP4", choice.reason)))
            result.replaced.append(Entry(path, "experts", choice.backend, reason))
        for outcome in records[module].outcomes if module in records else ():
            lapse = lapse_of(module, records[module]) if outcome.replaced else outcome.reason
            lapse = lapse or records[module].lapses.get(outcome.kind)
            if lapse is not None:
                result.skipped.append(Entry(path, outcome.kind, "", lapse))
                continue
            choice = _choose(outcome, records[module].formula, places[module])
            reason = "; ".join(filter(None, (outcome.reason, choice.reason, *notes.get(module, ()))))
            result.replaced.append(Entry(path, outcome.kind, choice.backend, reason))
    return result


def lapse_of(module: nn.Module, record: Record) -> str | None:
    """Why a replacement no longer runs, if it does not."""
    if record.function is None:
        return "its kernel could not be restored when the model was loaded"
    if "forward" not in vars(module):
        return "its forward was reset after kernelize"
    if getattr(record.function, "__wrapped__", None) is not type(module).forward:
        return "the forward of its class has changed since kernelize"
    if record.formula is not None and not facts_hold(module, record.formula):
        return "its settings have changed since kernelize"
    return obstacle(module, record.formula) if isinstance(record.formula, Experts) else None


def _choose(outcome: Outcome, formula: Formula | None, placement: Placement) -> Choice:
    if not outcome.built_in:
        return Choice("mapping")
    device, dtype = placement
    differs = (isinstance(formula, Norm) and (dtype, dtype) not in formula.dtypes) or (
        isinstance(formula, Activation) and dtype not in formula.dtypes
    )
    if differs and dtype in KERNEL_DTYPES:
        return Choice("reference", f"its own code runs, as it differs from the kernel in {dtype}")
    if device.type == "meta" and dtype in KERNEL_DTYPES:
        return Choice("reference", "only while its weights are on the meta device")
    try:
        return choose_backend(device, (dtype,), _operator(outcome, formula))
    except RuntimeError as refusal:
        return Choice("none", str(refusal))


def _operator(outcome: Outcome, formula: Formula | None) -> str:
    """Its name matters only for the activations, and all the gated ones have the same backends."""
    if outcome.kind == "gated_mlp":
        return "swiglu"
    return formula.operator if isinstance(formula, Activation) else ""
