"""SFT, DPO or GRPO of SmolLM2-135M with LoRA, on questions about Python. It needs trl and peft.

python examples/with_trl.py sft --output tuned
"""

import argparse
from pydoc_data.topics import topics

import torch
import trl
from datasets import Dataset
from peft import LoraConfig

import polykernel

ANSWER_WORDS = 30


def rows_for(method: str) -> Dataset:
    """An answer is the start of its topic in Python's language reference. A bad one is another topic's."""
    answers = [" ".join(text.partition("\n\n")[2].split()[:ANSWER_WORDS]) for text in topics.values()]
    chats = [[{"role": "assistant", "content": each}] for each in answers]
    columns = {"prompt": [[{"role": "user", "content": f"Explain {name} in Python."}] for name in topics]}
    others = {"sft": {"completion": chats}, "dpo": {"chosen": chats, "rejected": chats[::-1]}, "grpo": {}}
    return Dataset.from_dict(columns | others[method])


def short_words(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    return [-len(text := each[0]["content"]) / (len(text.split()) + 1) for each in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=("sft", "dpo", "grpo"))
    parser.add_argument("--output", required=True, help="the folder for the adapter")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cpu", action="store_true", default=not torch.accelerator.is_available())
    args = parser.parse_args()
    name, samples = args.method.upper(), args.method == "grpo"
    settings = getattr(trl, f"{name}Config")(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=3e-4,
        logging_steps=5,
        use_cpu=args.cpu,
        bf16=not args.cpu,
        model_init_kwargs={"dtype": torch.float32 if args.cpu else torch.bfloat16},
        **({"num_generations": 4, "max_completion_length": 24} if samples else {}),
    )
    trainer = getattr(trl, f"{name}Trainer")(
        args.model,
        args=settings,
        train_dataset=rows_for(args.method),
        peft_config=LoraConfig(r=16, target_modules="all-linear"),
        **({"reward_funcs": short_words} if samples else {}),
    )
    polykernel.kernelize(trainer)
    trainer.train()
    trainer.save_model()
    print(polykernel.report(trainer))


if __name__ == "__main__":
    main()
