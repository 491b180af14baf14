"""What `report` returns, and how it is printed."""

import re
from collections import Counter
from dataclasses import dataclass, field

UNCOUNTED = "calls in compiled code are not counted"
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Entry:
    """`backend` is "triton", "cpu", "sycl" or "reference"; "mapping" for a user's kernel layer.

    It is "none" where `use_backend` forces one that cannot run the layer, and empty if that was skipped.
    A trainer's own entry has "trainer".
    `calls` is how often the kernel has run since `kernelize`. `fallbacks` counts the other calls, by reason.
    """

    path: str
    kind: str
    backend: str
    reason: str
    calls: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Report:
    replaced: list[Entry]
    skipped: list[Entry]

    def __str__(self) -> str:
        has_run = any(entry.calls or entry.fallbacks for entry in (*self.replaced, *self.skipped))
        groups: dict[tuple[str, ...], list[Entry]] = {}
        statuses = [(_status(entry, has_run), entry) for entry in self.replaced]
        for status, entry in (*statuses, *(("skipped", entry) for entry in self.skipped)):
            key = status, _INDEX.sub("0", entry.path), entry.kind, entry.backend, entry.reason
            groups.setdefault(key, []).append(entry)
        rows = [("status", "path", "kind", "backend", "calls" * has_run, "reason")]
        for (status, _, kind, backend, reason), entries in groups.items():
            calls = sum(entry.calls for entry in entries)
            shown = str(calls) if has_run and (calls or status != "skipped") else ""
            fallbacks = sum((Counter(entry.fallbacks) for entry in entries), Counter[str]())
            remarks = [reason] if reason else []
            remarks += [f"{count} fell back: {why}" for why, count in fallbacks.most_common()]
            rows.append((status, _paths(entries), kind, backend, shown, next(iter(remarks), "")))
            rows += [("",) * 5 + (remark,) for remark in remarks[1:]]  # type: ignore[misc]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()
            for row in rows
        ]
        idle = sum(status != "replaced" for status, _ in statuses)
        total = f"{len(self.replaced)} replaced" + f" ({idle} of them without a counted call)" * bool(idle)
        return "\n".join([*lines, f"{total}, {len(self.skipped)} skipped"])


def _status(entry: Entry, has_run: bool) -> str:
    if entry.calls or not has_run:
        return "replaced"
    return "compiled" if UNCOUNTED in entry.reason else "fell back" if entry.fallbacks else "not called"


def _paths(entries: list[Entry]) -> str:
    """Such as `layers.0-31.mlp (32)`. The paths differ only in their indices."""
    first = entries[0].path
    if len(entries) == 1:
        return first or "(model)"
    indices = zip(*(map(int, _INDEX.findall(entry.path)) for entry in entries), strict=True)
    ranges = (_range(set(values)) for values in indices)
    return f"{_INDEX.sub(lambda _: next(ranges), first)} ({len(entries)})"


def _range(values: set[int]) -> str:
    low, high = min(values), max(values)
    if high - low + 1 == len(values):
        return f"{low}-{high}" if high > low else str(low)
    return ",".join(map(str, sorted(values))) if len(values) <= 4 else "*"
