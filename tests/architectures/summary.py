"""What the sweep's results come to: the figures that must hold, and the generated part of docs/models.md."""

import re
from pathlib import Path

import transformers
from architectures.cases import CANNOT_RUN, CAUSAL, OTHERS
from architectures.census import KINDS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARKER = "<!-- The rest of this page is generated. -->\n"

FEWEST_WITH_KERNEL, FEWEST_WITH_FUSED_LOSS, LEAST_SHARE = 135, 100, 0.9
# A newer transformers brings types that need an entry in OVERRIDES, but never this many.
MOST_FAILURES = 0.1

_TITLES = {
    "rms_norm": "RMS norms",
    "gated_mlp": "Gated MLPs",
    "rope": "Rotary layers",
    "experts": "Expert layers",
}


def figures(results):
    """Each figure's title, its count, the total that it is a part of, and the least that it may be."""
    ran = [result for name, result in results.items() if name in CAUSAL and not result.failure]
    types = len(CAUSAL)
    yield "Causal LM types that run", len(ran), types, (1 - MOST_FAILURES) * types
    yield "Types that get a kernel", sum(bool(r.operators) for r in ran), len(ran), FEWEST_WITH_KERNEL
    yield "Types whose loss is fused", sum(r.fused_loss for r in ran), len(ran), FEWEST_WITH_FUSED_LOSS
    for kind in KINDS:
        replaced, total = (sum(result.layers[kind][index] for result in ran) for index in (0, 1))
        yield f"{_TITLES[kind]} replaced", replaced, total, max(1, LEAST_SHARE * total)


def faults(results):
    short = [
        f"{title}: only {count} of {total}"
        for title, count, total, least in figures(results)
        if count < least
    ]
    wrong = {name: found for name, result in results.items() if (found := result.disagreements())}
    return short + [f"{name} disagrees with eager: {found}" for name, found in wrong.items()]


def failures(results):
    return {name: result.failure for name, result in results.items() if result.failure}


def page_is_for_this_version():
    named = re.search(r"## Results with transformers (\S+)", PAGE.read_text())
    assert named, f"{PAGE} names no version of transformers"
    return named[1] == transformers.__version__


def page(results):
    """docs/models.md as it should be."""
    lines = ["", f"## Results with transformers {transformers.__version__}"]
    lines += _table(["", "Count", "Of"], [figure[:3] for figure in figures(results)])
    for title, names in (
        ("Causal language models", CAUSAL),
        ("Encoders, vision and multimodal models", OTHERS),
    ):
        rows = [
            _row(name, results[name])
            for name in sorted(names)
            if name in results and not results[name].failure
        ]
        lines += ["", f"### {title}", *_table(["Type", *_TITLES.values(), "Loss", "Left alone"], rows)]
    lines += ["", "### Types that the test cannot run, even without polykernel"]
    reasons = {name: reason for name, reason in CANNOT_RUN.items() if name in CAUSAL} | failures(results)
    lines += _table(["Type", "Reason"], [(f"`{name}`", reason) for name, reason in sorted(reasons.items())])
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


def _row(name, result):
    counts = [f"{replaced}/{total}" if total else "" for replaced, total in map(result.layers.get, KINDS)]
    reasons = dict.fromkeys(f"`{kind}`: {reason}" for (kind, _), reason in result.missed.items())
    return f"`{name}`", *counts, "fused" if result.fused_loss else "", "; ".join(reasons)


def _table(titles, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (titles, *rows)]
    return ["", lines[0], "|---" * len(titles) + "|", *lines[1:]]
