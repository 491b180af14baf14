"""What the sweep's results come to: the figures that must hold, and the generated part of docs/models.md."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

import transformers
from architectures.cases import CANNOT_RUN, CAUSAL
from architectures.census import KINDS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARKER = "<!-- The rest of this page is generated. -->\n"

FEWEST_WITH_KERNEL, FEWEST_WITH_FUSED_LOSS, LEAST_SHARE = 135, 100, 0.9
FEWEST_WITHOUT_PADDING = 120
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
    yield "Types that drop their padding", sum(r.drops_padding for r in ran), len(ran), FEWEST_WITHOUT_PADDING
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
    replaced, missed, not_run = defaultdict(list), defaultdict(list), defaultdict(list)
    padded = defaultdict(list)
    for name, result in sorted(results.items()):
        if result.failure:
            continue
        label = re.sub(r"^\S+", r"`\g<0>`", name)  # A task may follow the type.
        kinds = [kind for kind in KINDS if result.layers[kind][0]] + ["loss"] * result.fused_loss
        replaced[", ".join(kinds) or "None of these kinds"].append(label)
        for kind, reason in dict.fromkeys((kind, reason) for (kind, _), reason in result.missed.items()):
            share = " ({}/{})".format(*result.layers[kind]) if kind in KINDS else ""
            missed[kind, reason].append(label + share)
        if result.why_padding_stays:
            reason = re.sub(r"(?<=Error):.*", "", result.why_padding_stays)  # Messages vary with torch.
            padded[re.sub(r"\S+\.\d+(\.\S+)?", "a layer", reason)].append(label)
    reasons = {name: reason for name, reason in CANNOT_RUN.items() if name in CAUSAL} | failures(results)
    for name, reason in sorted(reasons.items()):
        not_run[reason].append(f"`{name}`")

    largest_first = sorted(replaced.items(), key=lambda group: -len(group[1]))
    sections = {
        f"## Results with transformers {transformers.__version__}": [
            f"{title}: {count} of {total}" for title, count, total, _ in figures(results)
        ],
        "### Types, by the kinds of layer replaced in them": [
            f"**{kinds}**: {', '.join(names)}" for kinds, names in largest_first
        ],
        "### Layers left alone, with the share that is replaced": [
            f"**{kind}** in {', '.join(names)}: {reason}" for (kind, reason), names in sorted(missed.items())
        ],
        "### Types that keep their padding": [
            f"{', '.join(names)}: {reason}" for reason, names in sorted(padded.items())
        ],
        "### Types that the test cannot run, even without polykernel": [
            f"{', '.join(names)}: {reason}" for reason, names in not_run.items()
        ],
    }
    text = "".join(f"\n{title}\n\n{''.join(map(_bullet, items))}" for title, items in sections.items())
    return PAGE.read_text().partition(MARKER)[0] + MARKER + text


def _bullet(text):
    lines = textwrap.wrap(f"- {text}", 120, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(lines) + "\n"
