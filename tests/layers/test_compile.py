"""torch.compile over a kernelized model."""

import pytest
import torch
from layers.models import MLP, WIDTH, Block, assert_agree, causal_lm, twins
from setups import training
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.nn import functional


class Recorder:
    """A backend that remembers the graphs it is given."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return aot_eager(graph, inputs)

    def operators(self):
        parts = [part for graph in self.graphs for part in graph.modules() if hasattr(part, "graph")]
        targets = {str(node.target) for part in parts for node in part.graph.nodes}
        return {target.split(".")[1] for target in targets if target.startswith("polykernel.")}


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("phi3", {"rms_norm", "add_rms_norm", "rope", "silu_and_mul"}),
        ("gemma2", {"rms_norm", "add_rms_norm", "rope"}),
        ("gpt2", {"gelu_tanh"}),
    ],
)
def test_whole_model_is_one_graph(name, operators, native_device):
    model, untouched = twins(causal_lm(name, layers=1).eval(), native_device)
    model.loss_type = "ForCausalLM"  # Or transformers logs a warning, which breaks the graph.
    backend = Recorder()
    assert_agree(model, untouched, torch.compile(model, backend=backend, fullgraph=True))
    assert backend.operators() == operators


def test_layers_compiled_one_by_one_share_a_graph(native_device):
    model, untouched = twins(causal_lm("llama", layers=3), native_device)
    backend = Recorder()
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_agree(model, untouched)
    assert len(backend.graphs) == 1
    assert backend.operators() == {"rms_norm", "add_rms_norm", "rope", "swiglu"}


def test_a_compiled_decoder_keeps_the_fused_loss(native_device, calls):
    model, untouched = training.pair(native_device, layers=1)
    model.model.compile(backend=(backend := Recorder()), fullgraph=True)
    inputs = training.batch(native_device) | {"use_cache": False}
    training.assert_near(training.step(model, inputs), training.step(untouched, inputs))
    assert (len(backend.graphs), calls["linear_cross_entropy"]) == (1, 1)


@pytest.mark.slow
def test_lora_and_autocast_in_one_graph(native_device):
    model, untouched = map(training.with_lora, training.pair(native_device, layers=1))
    for each in (model, untouched):
        each.forward = torch.autocast(native_device.type, torch.bfloat16)(each.forward)
    model.compile(backend=(backend := Recorder()), fullgraph=True)
    inputs = training.batch(native_device) | {"use_cache": False}
    training.assert_near(training.step(model, inputs), training.step(untouched, inputs), 0.05)
    assert "rope" in " ".join(backend.operators())


def test_checkpointing_in_one_graph(native_device):
    model, untouched = twins(Block(), native_device)

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)

    assert_agree(model, untouched, torch.compile(checkpointed, backend=Recorder(), fullgraph=True))


class Functional(MLP):
    def forward(self, x):
        return self.down(functional.gelu(self.gate(x), approximate="tanh") * self.up(x))


def test_new_lengths_and_new_settings(native_device):
    model, untouched = twins(nn.Sequential(Block(), Functional(), nn.LayerNorm(WIDTH)), native_device)
    backend = Recorder()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for length, stance in ((5, "default"), (9, "fail_on_recompile"), (70_000, "fail_on_recompile")):
        x = torch.randn(length, WIDTH, device=native_device)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), untouched(x), rtol=1e-3, atol=1e-3)
    assert backend.operators() == {"add_rms_norm", "swiglu", "geglu"}
    for each in (model, untouched):
        each[0].norm.tiny, each[0].mlp.act = 0.5, nn.Tanh()
    torch.testing.assert_close(compiled(x), untouched(x), rtol=1e-3, atol=1e-3)


def test_hooks_on_fused_modules_are_compiled_in(native_device):
    model, untouched = twins(Block(), native_device)
    for each in (model, untouched):
        each.norm.register_forward_hook(lambda module, args, output: output + 1)
        each.mlp.act.register_forward_pre_hook(lambda module, args: args[0] * 2)
    assert_agree(model, untouched, torch.compile(model, backend=Recorder(), fullgraph=True))
