"""Trains one model three times on the same text, and prints how far each loss curve lies from eager's.

On a GPU in bf16, with nothing to download: random weights, and the bytes of Python's language reference.
    python benchmarks/loss_curve.py benchmarks/byte_llama.json --precision bfloat16
The same on a CPU:
    python benchmarks/loss_curve.py benchmarks/byte_llama.json --precision float32 --batch 4 --length 128
A pretrained model, with fp32 weights under bf16 autocast:
    python benchmarks/loss_curve.py HuggingFaceTB/SmolLM2-135M-Instruct --learning-rate 2e-5
The same with LoRA, which needs peft:
    python benchmarks/loss_curve.py HuggingFaceTB/SmolLM2-135M-Instruct --lora
"""

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import polykernel
from polykernel.measure.compare.lora import enable_checkpointing

CONTENDERS = {
    "eager": lambda model: model,
    "polykernel": polykernel.kernelize,
    "torch.compile": torch.compile,
}
WARM_UP_SHARE = 0.1
ROWS_SHOWN = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hub name or a saved model's folder; or a config's JSON file")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's language reference")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--precision", choices=("autocast", "bfloat16", "float32"), default="autocast")
    parser.add_argument("--lora", action="store_true", help="train rank-16 adapters, with checkpointing")
    parser.add_argument(
        "--fp32", action="store_true", help="also give each curve's distance from eager in fp32"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random weights and the batches")
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(True) or "cpu")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if args.text and not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")
    return args


def model_and_tokens(name: str, text: str) -> tuple[nn.Module, Tensor]:
    if not Path(name).is_file():
        tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), torch.tensor(tokens)
    config = AutoConfig.from_pretrained(name)
    if config.vocab_size < 256:
        raise SystemExit(f"bytes need a vocabulary of 256, but {name} has {config.vocab_size}")
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32), torch.tensor(list(text.encode()))


def with_lora(model: nn.Module) -> nn.Module:
    """On all linear layers but the head. PEFT keeps the adapters in fp32."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)  # Every contender starts from the same adapters.
    enable_checkpointing(model)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def loss_curve(model: nn.Module, batches: Tensor, learning_rate: float, autocast: bool) -> Tensor:
    torch.manual_seed(0)
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), learning_rate, (0.9, 0.95)), []
    for step, tokens in enumerate(batches):
        progress = (step + 0.5) / len(batches)
        share = min(progress / WARM_UP_SHARE, (1 - progress) / (1 - WARM_UP_SHARE))
        optimizer.param_groups[0]["lr"] = learning_rate * share
        with torch.autocast(batches.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def print_curves(curves: dict[str, Tensor]) -> None:
    steps = len(curves["eager"])
    print(f"\n{'step':>13}" + "".join(f"{name:>15}" for name in curves))
    for step in torch.linspace(0, steps - 1, ROWS_SHOWN + 1).long().unique().tolist():
        print(f"{step + 1:>13}" + "".join(f"{curve[step]:>15.5f}" for curve in curves.values()))
    print_distances(curves, "eager", curves["eager"])


def print_distances(curves: dict[str, Tensor], title: str, reference: Tensor) -> None:
    print(f"\n{f'from {title}':<13}{'mean':>15}{'largest':>15}")
    for name, curve in curves.items():
        if curve is not reference:
            distance = (curve - reference).abs()
            print(f"{name:<13}{distance.mean():>15.2e}{distance.max():>15.2e}")


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    start, tokens = model_and_tokens(args.model, text)
    if len(tokens) < args.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length {args.length}")
    windows = tokens.unfold(0, args.length, 1)
    batches = windows[torch.randint(len(windows), (args.steps, args.batch))].to(args.device)
    dtype, curves = torch.bfloat16 if args.precision == "bfloat16" else torch.float32, {}
    for name, prepare in CONTENDERS.items():
        began, model = time.perf_counter(), copy.deepcopy(start).to(args.device, dtype)
        model = prepare(with_lora(model) if args.lora else model)
        curves[name] = loss_curve(model, batches, args.learning_rate, args.precision == "autocast")
        replaced = sorted({f"{entry.kind} ({entry.backend})" for entry in polykernel.report(model).replaced})
        print(f"{name}: {time.perf_counter() - began:.1f} s", *replaced, sep=", ", flush=True)
    print_curves(curves)
    if args.fp32:
        model = start.to(args.device, dtype).float()  # The same rounded weights.
        exact = loss_curve(with_lora(model) if args.lora else model, batches, args.learning_rate, False)
        print_distances(curves, "fp32", exact)


if __name__ == "__main__":
    main()
