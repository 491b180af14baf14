"""The whole sweep: PYTHONPATH=tests python -m architectures [--write | --adapters | --decoding] [type ...]"""

import argparse
from collections import Counter

import torch
import transformers
from architectures import summary
from architectures.cases import CASES
from architectures.sweep import EVERY_BATCH, examine


def with_adapters(names, device):
    from architectures.adapters import examine_adapters

    results = {}
    for name in names:
        result = results[name] = examine_adapters(CASES[name], device)
        worst = max(((error, setup) for setup, error in result.errors.items()), default="it does not run")
        print(f"{name}: {result.fused} layers fused; {worst}", *result.reasons, sep="; ", flush=True)
    for setup, count in Counter(setup for result in results.values() for setup in result.errors).items():
        print(f"Models judged with {setup}: {count}")
    print(f"Models with fused layers: {sum(bool(each.fused) for each in results.values())}")
    return (
        "\n".join(f"{name}: {each.disagreements()}" for name, each in results.items() if each.disagreements())
        or None
    )


def decoding(names, device):
    from architectures.decoding import examine_decoding

    results = {}
    for name in (name for name in names if CASES[name].task in ("CausalLM", "ImageTextToText")):
        result = results[name] = examine_decoding(CASES[name], device)
        worst = f"{max(result.errors.values()):.2f}" if result.errors else "it does not generate"
        print(
            f"{name}: {result.replayed} of {len(result.errors)} calls replayed; {worst}",
            *result.reasons,
            sep="; ",
            flush=True,
        )
    print(f"Models judged: {sum(bool(each.errors) for each in results.values())}")
    print(f"Models captured: {sum(each.is_captured for each in results.values())}")
    return (
        "\n".join(f"{name}: {each.disagreements()}" for name, each in results.items() if each.disagreements())
        or None
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m architectures", description=__doc__)
    parser.add_argument("types", nargs="*", help="examine only these, and list what is left alone in them")
    parser.add_argument("--write", action="store_true", help="regenerate docs/models.md")
    parser.add_argument("--adapters", action="store_true", help="examine LoRA with its options instead")
    parser.add_argument("--decoding", action="store_true", help="examine generate instead")
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.types if name not in CASES]:
        parser.error(f"the sweep has no type {', '.join(unknown)}")
    if arguments.types and arguments.write:
        parser.error("--write needs every type")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("Errors are shares of the tolerance, so that anything above 1 is a disagreement.")
    if arguments.decoding:
        return decoding(arguments.types or CASES, arguments.device)
    if arguments.adapters:
        return with_adapters(arguments.types or CASES, arguments.device)
    results = {}
    for name in arguments.types or CASES:
        result = results[name] = examine(CASES[name], arguments.device, bf16=True, batches=EVERY_BATCH)
        errors = ", ".join(f"{precision} {error:.2f}" for precision, (error, _) in result.errors.items())
        print(f"{name}: {result.failure or errors}", flush=True)
        if arguments.types and result.why_padding_stays:
            print(f"    padding: {result.why_padding_stays}")
        for (kind, path), reason in result.missed.items() if arguments.types else ():
            print(f"    {kind} {path}: {reason}")
    if arguments.types:
        return any(result.failure or result.disagreements() for result in results.values())
    for title, count, total, _ in summary.figures(results):
        print(f"{title}: {count} of {total}")
    for precision in dict.fromkeys(name for result in results.values() for name in result.errors):
        print(
            f"Models judged in {precision}: {sum(precision in result.errors for result in results.values())}"
        )
    if arguments.write:
        summary.PAGE.write_text(summary.page(results))
    return "\n".join(summary.faults(results)) or None


if __name__ == "__main__":
    raise SystemExit(main())
