"""Every operator by name, with its reference, sample inputs and benchmark shapes."""

from importlib import import_module
from pathlib import Path

from ._samples import Entry, Maker, Place, Sample, Workload, is_variable

CATALOGUE: dict[str, Entry] = {
    entry.name: entry
    for samples in sorted(Path(__file__).parent.glob("*/samples.py"))
    for entry in import_module(f".{samples.parent.name}.samples", __package__).ENTRIES
}
