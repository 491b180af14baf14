"""Every operator by name, with its reference, sample inputs and benchmark shapes."""

from ._samples import Entry, Maker, Place, Sample, Workload, is_variable
from .activation.samples import ENTRIES as ACTIVATIONS
from .clamped.samples import ENTRIES as CLAMPED
from .loss.samples import ENTRIES as LOSSES
from .moe.samples import ENTRIES as MIXTURES
from .mx.samples import ENTRIES as CONVERSIONS
from .norm.samples import ENTRIES as NORMS
from .normed_rope.samples import ENTRIES as NORMED_ROTATIONS
from .rope.samples import ENTRIES as ROTATIONS

CATALOGUE: dict[str, Entry] = {
    entry.name: entry
    for entry in (
        *ACTIVATIONS,
        *NORMS,
        *ROTATIONS,
        *NORMED_ROTATIONS,
        *LOSSES,
        *CLAMPED,
        *CONVERSIONS,
        *MIXTURES,
    )
}

__all__ = ["CATALOGUE", "Entry", "Maker", "Place", "Sample", "Workload", "is_variable"]
