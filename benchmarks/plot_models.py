"""Draws the results of models.py: `python benchmarks/plot_models.py results.json docs/speed.svg`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from polykernel.measure.bench.plot import COLOURS
from polykernel.measure.timing import COMPILE, EAGER, LIGER, OURS

LABELS = {EAGER: "eager", LIGER: "Liger-Kernel", COMPILE: "torch.compile", OURS: "polykernel"}
# Each panel's title, phase, field, the field's unit (None for eager's value), and its format.
PANELS = [
    ("Training step (ms)", "train", "seconds", 1e-3, "%.0f"),
    ("Its peak memory (GiB)", "train", "peak_bytes", 2**30, "%.1f"),
    ("Decoding a token (eager = 1)", "decode", "seconds", None, "%.2f"),
]
THICKNESS = 0.21


def draw(results: dict[str, Any]) -> Figure:
    models = results["models"]
    figure = Figure(figsize=(10, 1.1 + 0.95 * len(models)), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, phase, field, unit, number) in zip(panels, PANELS, strict=True):
        rows = [found[phase]["results"] for found in models.values()]
        ran = [name for name in LABELS if all(name in row for row in rows)]
        for place, name in enumerate(ran):
            heights = [index + (place - (len(ran) - 1) / 2) * THICKNESS for index in range(len(models))]
            values = [row[name][field] / (unit or row[EAGER][field]) for row in rows]
            bars = axes.barh(heights, values, THICKNESS, color=COLOURS[name], label=LABELS[name])
            axes.bar_label(bars, fmt=number, fontsize=8, padding=2)
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.14)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    names = [f"{name}\n{f['train']['batch']} x {f['train']['length']} tokens" for name, f in models.items()]
    panels[0].set_yticks(range(len(models)), names)
    panels[0].invert_yaxis()
    title = f"{results['system']['device_name']}, bf16. Shorter is better."
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(LABELS), frameon=False, title=title)
    return figure


def save(figure: Figure, path: Path) -> None:
    """Text stays text, and the same results give the same file."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "polykernel"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("output", type=Path, help="a .svg, .png or .pdf file")
    options = parser.parse_args()
    save(draw(json.loads(options.results.read_bytes())), options.output)
