"""LoRA and CUDA graphs on other architectures. `python -m architectures --adapters` runs LoRA on all."""

import copy
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("peft")

from architectures.adapters import examine_adapters, trained_head
from architectures.cases import CASES
from architectures.sweep import _fp32_error, _inputs, _perturbed, _step

import polykernel
from polykernel.layers.buckets import REPEATS
from polykernel.layers.stack import cuda

UNLIKE = ["gemma3_text", "phi3", "gpt2", "opt", "qwen2_moe", "bert (MaskedLM)", "t5 (Seq2SeqLM)"]


@pytest.mark.slow
@pytest.mark.parametrize("name", UNLIKE)
def test_lora(native_device, name):
    result = examine_adapters(CASES[name], native_device)
    assert result.disagreements() == {}
    assert len(result.errors) >= 6 and result.fused >= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", UNLIKE)
def test_one_rank_on_every_backend(device, name):
    result = examine_adapters(CASES[name], device, [trained_head])
    assert result.errors and result.disagreements() == {} and result.fused >= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_repeated_steps(gpu, name, monkeypatch, record_property):
    """Whether the layers are captured or refused, the steps after that agree."""
    monkeypatch.setattr(cuda, "mark", lambda _: SimpleNamespace(query=lambda: True))
    eager = _perturbed(CASES[name]).to(gpu).train()
    ours = polykernel.kernelize(copy.deepcopy(eager))
    batches = [_inputs(CASES[name], eager.config, gpu) for _ in range(REPEATS + 2)]
    try:
        expected = [_step(eager, batch) for batch in batches]
    except Exception as error:
        pytest.skip(f"it does not run even without polykernel: {error}")
    errors = [_fp32_error(_step(ours, batch), step) for batch, step in zip(batches, expected, strict=True)]
    report = polykernel.report(ours)
    entries = [each for each in (*report.replaced, *report.skipped) if each.kind == "cuda_graph"]
    record_property("graphs", [each.calls or each.reason for each in entries])
    assert max(errors)[0] <= 1, (errors, entries)
    assert torch.rand(1, device=gpu) < 1  # After a failed capture, the generator would raise.
