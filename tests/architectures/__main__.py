"""The whole sweep, in fp32 and bf16: PYTHONPATH=tests python -m architectures [--write] [type ...]"""

import argparse

import torch
import transformers
from architectures import summary
from architectures.cases import CASES
from architectures.sweep import EVERY_BATCH, examine


def main():
    parser = argparse.ArgumentParser(prog="python -m architectures", description=__doc__)
    parser.add_argument("types", nargs="*", help="examine only these, and list what is left alone in them")
    parser.add_argument("--write", action="store_true", help="regenerate docs/models.md")
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.types if name not in CASES]:
        parser.error(f"the sweep has no type {', '.join(unknown)}")
    if arguments.types and arguments.write:
        parser.error("--write needs every type")
    transformers.logging.set_verbosity_error()
    print("Errors are shares of the tolerance, so that anything above 1 is a disagreement.")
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
