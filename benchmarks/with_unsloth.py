"""Unsloth as a contender. It patches transformers, and so runs in processes of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from steps import GIB, Record, Result
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from torch import nn
from transformers import PreTrainedTokenizerFast

from polykernel.measure.compare.jobs import QLORA
from polykernel.measure.compare.lora import ALPHA, RANK, draw_adapters

UNSLOTH = "unsloth"
RESULT_MARK = "result: "


def save_checkpoint(model: Any, folder: Path) -> Result:
    """With a tokenizer of bytes, since Unsloth loads no model without one."""
    if not (folder / "tokenizer.json").exists():
        model.save_pretrained(folder, max_shard_size="4GB")
        byte_tokenizer().save_pretrained(folder)
    return {}


def byte_tokenizer() -> PreTrainedTokenizerFast:
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def load_with_unsloth(folder: str, method: str, length: int, *, draws: bool = True) -> nn.Module:
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        folder, max_seq_length=length, dtype=torch.bfloat16, load_in_4bit=method == QLORA
    )
    if method == QLORA and not getattr(model, "is_loaded_in_4bit", False):
        raise SystemExit("Unsloth found no working bitsandbytes, and loaded the model in 16 bits")
    model = FastLanguageModel.get_peft_model(model, r=RANK, lora_alpha=ALPHA)
    if draws:
        draw_adapters(model)
    return model


@contextmanager
def unsloth_process(extra_path: Path | None, script: str) -> Iterator[subprocess.Popen[str]]:
    """Started early, since its imports are slow. It writes caches to its working folder."""
    paths = [extra_path, Path(__file__).parent, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in paths if path),
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-c", f"import unsloth, {script}; {script}.serve_unsloth()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8", "errors": "replace"}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def run_unsloth(process: subprocess.Popen[str], folder: Path, jobs: dict[str, Any], record: Record) -> None:
    with suppress(BrokenPipeError), process.stdin:
        print(json.dumps([str(folder), jobs], default=asdict), file=process.stdin)
    waiting = list(jobs)
    while waiting and (line := process.stdout.readline()):
        if line.startswith(RESULT_MARK):
            name, result = json.loads(line.removeprefix(RESULT_MARK))
            record(name, UNSLOTH, result)
            waiting.remove(name)
        elif line.strip():
            print(line, end="", file=sys.stderr)
    status = process.wait()
    for name in waiting:
        record(name, UNSLOTH, {"failure": f"its process ended with status {status}"})


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 20 * GIB
    return tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None)
