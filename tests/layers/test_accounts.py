"""The report's account of the fusions: how often each ran, and why one was missed."""

import subprocess
import sys

import pytest
import torch
from layers.batches import padded, stepped
from layers.models import MLP, WIDTH, Block, Norm, assert_agree, causal_lm, mixture, step, twins
from layers.test_fusion import turn
from torch import nn
from torch.nn import functional as F

from polykernel import kernelize, report, use_backend


def counts(model):
    found = {}
    for path, module in model.named_modules():
        for outcome in getattr(record := vars(module).get("_polykernel"), "outcomes", ()):
            found[path, outcome.kind] = (
                record.calls[outcome.kind],
                record.fallbacks.get(outcome.kind, {}),
            )
    return found


@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3", "mixtral"])
def test_each_entry_counts_one_call_for_a_step(native_device, name):
    model, _ = twins((mixture if name == "mixtral" else causal_lm)(name, layers=1), native_device)
    stepped(model, padded("right", native_device))
    found = {key: value for key, value in counts(model).items() if key[1] != "attention"}
    assert len(found) >= 8 and found == dict.fromkeys(found, (1, {}))


def test_fallbacks_have_their_reasons(native_device):
    model, _ = twins(Block(), native_device)
    with model.mlp.act.register_forward_hook(lambda *_: None):
        step(model)
    with use_backend("reference"):
        step(model)
    forced = 'use_backend("reference") is in force'
    assert counts(model) == {
        ("norm", "rms_norm"): (1, {forced: 1}),
        ("mlp", "gated_mlp"): (0, {"its activation is called, as it has a hook": 1, forced: 1}),
        ("mlp.act", "activation"): (
            0,
            {"its input is small, and torch's single call is as fast": 1, forced: 1},
        ),
    }


def test_a_forward_that_is_redefined_in_place(native_device, calls):
    def forward(self, x, scale=1.0, *, shift=0.0):
        return self.down(self.act(self.gate(x)) * self.up(x)) * scale + shift

    def reloaded(self, x, scale=1.0, *, shift=0.0):
        return self.down(self.act(self.up(x)) * self.gate(x)) * scale - shift

    model, untouched = twins(type("Custom", (MLP,), {"forward": forward})(), native_device)
    for name, value in {
        "__defaults__": (2.0,),
        "__kwdefaults__": {"shift": 1.0},
        "__code__": reloaded.__code__,
    }.items():
        setattr(forward, name, value)
        assert_agree(model, untouched)
        assert calls.pop("swiglu", 0) == 0
        assert_agree(kernelize(model), untouched)
        assert calls.pop("swiglu") == 1


def test_a_default_that_changes_after_compiling(native_device):
    def forward(self, x, scale=1.0):
        return self.down(self.act(self.gate(x)) * self.up(x)) * scale

    model, untouched = twins(type("Custom", (MLP,), {"forward": forward})(), native_device)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_agree(model, untouched, compiled)
    forward.__defaults__ = (2.0,)
    assert_agree(model, untouched, compiled)


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_a_patched_call_of_all_modules(native_device, monkeypatch, name):
    models, call = twins(Block(), native_device), getattr(nn.Module, name)
    monkeypatch.setattr(nn.Module, name, lambda *args: 1.5 * call(*args))
    assert_agree(*models)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(64, WIDTH), Norm(), nn.Linear(WIDTH, 64)
        self.gate, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def score(self, logits, labels):
        return F.cross_entropy(logits, labels)


TEXT = """\
class Custom(Language):
    def forward(self, x, labels):
        h = F.silu(self.gate(x)) * self.up(x)
        q, k = turn(h, h, x, x)
        h = q + k
        return F.cross_entropy(self.head(self.norm(h)), labels)
"""
FUSIONS = {"gated_mlp", "rope", "loss"}


def executed(text, filename="<string>", **names):
    namespace = {"Language": Language, "F": F, "turn": turn, **names}
    exec(compile(text, filename, "exec"), namespace)
    return report(kernelize(namespace["Custom"]()))


@pytest.mark.parametrize("stale", ["", TEXT.replace("q + k", "q - k")], ids=["no text", "another text"])
def test_each_fusion_that_lacks_its_source_is_reported(stale):
    found = executed(TEXT, stale=stale)
    assert {entry.kind for entry in found.skipped if "source" in entry.reason} == FUSIONS
    assert [(entry.path, "source" in entry.reason) for entry in found.replaced] == [("norm", True)]


def test_a_string_for_exec_is_source():
    assert {entry.kind for entry in executed(TEXT, text_of_the_model=TEXT).replaced} >= FUSIONS


def test_a_timed_cell_is_source(monkeypatch, tmp_path):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        "import polykernel; from torch import nn; from torch.nn import functional as F",
        "%%time\n\nclass Gated(nn.Module):\n    def forward(self, a, b):\n        return F.silu(a) * b\n",
        "print([entry.kind for entry in polykernel.report(polykernel.kernelize(Gated())).replaced])",
    ]
    script = (
        "import sys, ast; from IPython import InteractiveShell; from traitlets.config import Config\n"
        "shell = InteractiveShell.instance(config=Config(HistoryManager={'hist_file': ':memory:'}))\n"
        "for cell in ast.literal_eval(input()): shell.run_cell(cell, store_history=True)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=repr(cells), capture_output=True, text=True, check=True
    )
    assert "['gated_mlp']" in done.stdout


def by_an_einsum(self, x, labels):
    return F.cross_entropy(torch.einsum("th,vh->tv", self.norm(x), self.embed.weight), labels)


def by_a_scaled_weight(self, x, labels):
    return F.cross_entropy(F.linear(self.norm(x), 2 * self.embed.weight), labels)


def by_a_narrow_layer(self, x, labels):
    return self.score(self.up(self.norm(x)), labels)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (by_an_einsum, "do not go from a linear layer of its own"),
        (by_a_scaled_weight, "do not go from a linear layer of its own"),
        (by_a_narrow_layer, "up is a classifier"),
    ],
)
def test_a_missed_loss_is_reported(forward, reason):
    [entry] = report(kernelize(type("Custom", (Language,), {"forward": forward})())).skipped
    assert entry.kind == "loss" and reason in entry.reason
