"""Draws the results of jobs.py: `python benchmarks/plot_jobs.py results.json speed.svg`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from polykernel.measure.bench.plot import COLOURS
from polykernel.measure.timing import COMPILE, EAGER, LIGER, OURS

TITLES = {
    "full": "Full fine-tuning",
    "padded": "Padded batch",
    "packed": "Packed batch",
    "lora": "LoRA",
    "qlora": "QLoRA",
    "decoding": "Decoding",
}
NAMES = {EAGER: "eager", LIGER: "Liger-Kernel", COMPILE: "torch.compile", "unsloth": "Unsloth", OURS: OURS}
THICKNESS = 0.38


def bars_of(name: str, jobs: dict[str, Any]) -> tuple[tuple[str, dict[str, Any]], ...]:
    """Our result, and the fastest peer's."""
    results = jobs.get(name, {}).get("results", {})
    timed = {each: results[each] for each in NAMES if "ms" in results.get(each, {})}
    if OURS not in timed or len(timed) < 2:
        raise SystemExit(f"the results have no time for polykernel and a peer in the job {name!r}")
    return (OURS, timed.pop(OURS)), min(timed.items(), key=lambda each: each[1]["ms"])


def draw(results: dict[str, Any]) -> Figure:
    figure, labels = Figure(figsize=(9, 0.9 + 0.62 * len(TITLES)), layout="constrained"), []
    axes = figure.subplots()
    for row, (name, title) in enumerate(TITLES.items()):
        pair, job = bars_of(name, results["jobs"]), results["jobs"][name]
        for place, (contender, result) in enumerate(pair):
            speed, colour = pair[1][1]["ms"] / result["ms"], COLOURS[OURS if contender == OURS else EAGER]
            bar = axes.barh(row + (place - 0.5) * THICKNESS, speed, THICKNESS, color=colour)
            ratio = f" {speed:.2f}x" if contender == OURS else ""
            axes.bar_label(bar, [f"{NAMES[contender]}{ratio}: {describe(result)}"], fontsize=8, padding=3)
        size = f"batch {job['batch']}" if name == "decoding" else f"{job['batch']} x {job['length']}"
        labels.append(f"{title}\n{job['model']}, {size}")
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set_title(f"Speed beside the fastest peer. {results['system']['device_name']}, bf16.", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.45)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def describe(result: dict[str, Any]) -> str:
    if "rate" in result:
        return f"{result['rate']:.0f} tokens/s"
    return f"{result['ms']:.0f} ms, {result['peak_gib']:.1f} GiB"


def save(figure: Figure, path: Path) -> None:
    """Text stays text, and the same results give the same file."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "polykernel"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("output", type=Path, help="a .svg, .png or .pdf file")
    options = parser.parse_args()
    save(draw(json.loads(options.results.read_bytes())), options.output)


if __name__ == "__main__":
    main()
