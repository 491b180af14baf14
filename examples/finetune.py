"""Fine-tunes SmolLM2-135M on a text, with transformers' Trainer. It needs transformers and accelerate.

python examples/finetune.py --output tuned
torchrun --standalone --nproc-per-node 2 examples/finetune.py --output tuned
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

import polykernel

HELD_OUT_BATCHES = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", required=True, help="the folder for the tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's language reference")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="sequences per step and process")
    parser.add_argument("--length", type=int, default=256, help="tokens per sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--cpu", action="store_true", default=not torch.accelerator.is_available())
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if args.text and not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")
    return args


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # The reference has some sections under several topics, and none may be in both parts of the data.
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))
    tokens, held_out = tokenizer(text, verbose=False).input_ids, HELD_OUT_BATCHES * args.batch
    if len(tokens) < (needed := (held_out + 1) * args.length):
        raise SystemExit(f"the text has {len(tokens)} tokens, but this --batch and --length need {needed}")
    rows = torch.tensor(tokens).unfold(0, args.length, args.length)
    examples = [{"input_ids": row, "labels": row} for row in rows]

    # Without `use_kernels=False`, transformers may give some layers to kernels from the Hub.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        learning_rate=args.learning_rate,
        warmup_steps=args.steps // 10,
        use_cpu=args.cpu,
        bf16=not args.cpu,
        ddp_find_unused_parameters=False,
        logging_steps=10,
        save_strategy="no",
    )
    data = {"train_dataset": examples[:-held_out], "eval_dataset": examples[-held_out:]}
    trainer = Trainer(model, settings, default_data_collator, processing_class=tokenizer, **data)
    polykernel.kernelize(trainer)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        kinds = sorted({f"{entry.kind} ({entry.backend})" for entry in polykernel.report(model).replaced})
        print("kernels:", ", ".join(kinds))
        print(f"held-out loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
