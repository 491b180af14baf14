"""How long `kernelize` takes on Llama 3 8B."""

import time

import pytest
import torch

import polykernel


def test_under_two_seconds():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32, **sizes))
    start = time.thread_time()  # Which other tests, running beside this one, do not add to.
    polykernel.kernelize(model)
    assert time.thread_time() - start < 2
    assert model.num_parameters() > 8e9 and len(polykernel.report(model).replaced) >= 32 * 5
