"""What was replaced in a model, what was skipped, and why; and what has really run."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from torch import nn

from .._compat.modules import forward_of, is_compiled
from ..recognize import Activation, Experts, Formula, Norm, facts_hold
from ..runtime import KERNEL_DTYPES, Choice, choose_backend
from .built_in import SETTINGS_CHANGED, SMALL_INPUT
from .calls import CLASS_CHANGED, latest_fallbacks, was_compiled
from .entries import UNCOUNTED, Entry, Report
from .experts import obstacle
from .mxfp4 import PackedExperts
from .padding import why_kept, zeroes
from .placement import Placement, placements
from .record import Outcome, Record, record_of
from .trainers import entries_of, is_trainer, models_of
from .unserved import KIND as OTHER
from .unserved import unserved

_BYPASSED = "a trainer or other code called the decoder itself"
# These count only some calls of their module.
_PER_BATCH = {"loss", "attention", "padding", "linear", "fp8", "offload", "cuda_graph", "decoding"}
_IF_COMPILED = {"loss": "compiled code makes its own", "fp8": "compiled code does not use FP8"}


def report(model: object) -> Report:
    """The state of the model's layers now, on the device and in the dtype that they now have.

    A trainer's has all its models, under paths such as `ref_model.model.norm`, and an entry of its own.
    """
    entries = entries_of(model) if is_trainer(model) else []
    for name, each in models_of(model).items():
        found = report_for(each, placements(each))
        entries += (
            replace(e, path=".".join(filter(None, (name, e.path)))) for e in (*found.replaced, *found.skipped)
        )
    return Report([entry for entry in entries if entry.backend], [e for e in entries if not e.backend])


def report_for(model: nn.Module, places: Mapping[nn.Module, Placement]) -> Report:
    """As if each module had the device and dtype in `places`."""
    records = {module: record for module in places if (record := record_of(module))}
    notes: dict[nn.Module | None, dict[str, None]] = {}
    for module, record in records.items():
        for name, note in record.notes if not (record.recipe and why_inactive(module, record)) else ():
            with suppress(AttributeError):  # It has been removed since.
                notes.setdefault(module.get_submodule(name), {})[note] = None
    entries, large = list[Entry](), unserved(model, records) if records else {}
    for path, module in model.named_modules():
        if isinstance(module, PackedExperts):
            entries.append(_packed_entry(path, module, places[module]))
        if module in large:
            entries.append(Entry(path, OTHER, "", large[module]))
        if module in records:
            remarks = [*notes.get(module, ())]
            entries += _entries(model, path, module, records[module], places[module], remarks)
    return Report([entry for entry in entries if entry.backend], [e for e in entries if not e.backend])


def _entries(
    model: nn.Module, path: str, module: nn.Module, record: Record, placement: Placement, notes: list[str]
) -> Iterator[Entry]:
    counted: set[str] = set()  # Counts are by kind, and go to the first such replacement.
    for outcome in record.outcomes:
        kind = outcome.kind
        if not outcome.replaced:
            yield Entry(path, kind, "", outcome.reason)
            continue
        calls = 0 if kind in counted else record.calls.get(kind, 0)
        fallbacks = {} if kind in counted else dict(record.fallbacks.get(kind, {}))
        counted.add(kind)
        inactive = why_inactive(module, record) or latest_fallbacks(module).get(kind)
        if kind == "padding" and outcome.built_in:
            inactive = inactive or why_kept(module, record)
        if kind == "padding" and "padding" not in record.calls and _is_bypassed(model, module, record):
            inactive = inactive or f"{_BYPASSED}; pass unpad=True"
        if kind == "loss" and (bypasses := _bypasses(model, module)) > 0:
            fallbacks[_BYPASSED] = bypasses
            inactive = inactive or (None if calls else "it has never run")
        if inactive is not None:
            yield Entry(path, kind, "", inactive, calls, fallbacks)
            continue
        choice = _choose(outcome, record.formula, placement)
        remarks = [outcome.reason, choice.reason, *(notes or [_size_limit(record.formula, placement)])]
        if not calls and was_compiled(module):
            remarks.append(_IF_COMPILED.get(kind, UNCOUNTED))
        yield Entry(path, kind, choice.backend, "; ".join(filter(None, remarks)), calls, fallbacks)


def _packed_entry(path: str, module: PackedExperts, placement: Placement) -> Entry:
    choice = _choose(Outcome("experts", True), None, placement)
    reason = "; ".join(filter(None, ("its weights stay in MXFP4", choice.reason)))
    if choice.backend == "reference" and module.calls:
        return Entry(path, "experts", choice.backend, reason, 0, {choice.reason: module.calls})
    return Entry(path, "experts", choice.backend, reason, module.calls)


def _bypasses(model: nn.Module, owner: nn.Module) -> int:
    """The calls of the decoder in `owner` that reached no loss in it or in a model around it."""
    if is_compiled(getattr(owner, "base_model", owner)):  # Its layers count traces, and not calls.
        return 0
    layers = (record for each in owner.modules() if each is not owner and (record := record_of(each)))
    totals = (each.total(kind) for each in layers for kind in {*each.calls, *each.fallbacks} - _PER_BATCH)
    losses = (
        record.total("loss")
        for each in model.modules()
        if (record := record_of(each)) and record.total("loss") and _are_nested(owner, each)
    )
    return min(totals, default=0) - sum(losses)  # The least used layer's, as checkpointing repeats some.


def _is_bypassed(model: nn.Module, owner: nn.Module, record: Record) -> bool:
    """With `unpad=True`, the decoder drops its pads by itself."""
    has_loss = any(outcome.kind == "loss" and outcome.replaced for outcome in record.outcomes)
    return has_loss and not zeroes(record) and _bypasses(model, owner) > 0


def _are_nested(first: nn.Module, second: nn.Module) -> bool:
    return first in second.modules() or second in first.modules()


def _size_limit(formula: Formula | None, placement: Placement) -> str:
    call = formula and formula.single_call
    if not call or (call == "rms_norm" and placement[0].type == "cpu"):
        return ""
    return f"only for inputs of {SMALL_INPUT:,} elements or more"


def why_inactive(module: nn.Module, record: Record) -> str | None:
    """Why a replacement no longer runs, if it does not."""
    if "forward" not in vars(module):
        return "its forward was reset after kernelize"
    if getattr(record.function, "__wrapped__", None) is not forward_of(type(module)):
        return CLASS_CHANGED
    if record.formula is not None and not facts_hold(module, record.formula):
        return SETTINGS_CHANGED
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
    """Its name matters only for the experts and activations. All the gated ones have the same backends."""
    if outcome.kind == "gated_mlp":
        return "swiglu"
    if outcome.kind == "experts":
        return "moe"
    return formula.operator if isinstance(formula, Activation) else ""
