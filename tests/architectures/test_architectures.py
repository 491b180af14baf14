"""Every causal LM of the installed transformers, and some other models, before and after `kernelize`."""

import gc
import inspect
import warnings
from dataclasses import replace

import pytest

pytest.importorskip("transformers")

from architectures import summary
from architectures.cases import CASES
from architectures.sweep import EACH_KIND_ONCE, examine

import polykernel
from polykernel.recognize import Recognizer

# One of each way to round: `python -m architectures` runs them all in bf16.
IN_BF16 = {"llama", "gemma2", "olmo2", "cohere", "gpt2", "bert", "glm", "gpt_oss", "mamba2", "qwen3_next"}


@pytest.fixture
def rare_collections():
    """Each full collection walks all of transformers, and syntax trees set off hundreds."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*thresholds)


@pytest.fixture
def copies_examined_once(monkeypatch):
    """Most models have the same rotary function, letter for letter. Each is still rewritten and compared."""
    examine_rope, found = Recognizer.rope, {}

    def text(function):
        used = [function.__globals__.get(name) for name in function.__code__.co_names]
        return inspect.getsource(function), *(
            text(f) for f in used if inspect.isfunction(f) and f is not function
        )

    def rope(self, function, *arguments):
        if function.__name__ != "apply_rotary_pos_emb":
            return examine_rope(self, function, *arguments)
        if (key := (text(function), repr(arguments))) not in found:
            found[key] = examine_rope(self, function, *arguments)
        return found[key]

    monkeypatch.setattr(Recognizer, "rope", rope)


# One test, so that parallel workers do not each run the sweep for their part of the figures.
@pytest.mark.slow
def test_every_architecture(native_device, rare_collections, copies_examined_once):
    results = {
        name: examine(case, native_device, bf16=name in IN_BF16, batches=EACH_KIND_ONCE)
        for name, case in CASES.items()
    }
    assert summary.faults(results) == []
    assert [name for name in IN_BF16 if not {"autocast", "bf16"} & results[name].errors.keys()] == []
    failures = summary.failures(results)
    for name, reason in failures.items():
        warnings.warn(f"{name} does not run even without polykernel: {reason}", stacklevel=1)
    if summary.page_is_for_this_version() and native_device.type == "cpu":
        assert failures == {}
        assert summary.PAGE.read_text() == summary.page(results), (
            "docs/models.md is stale; run PYTHONPATH=tests python -m architectures --write"
        )


def forget_offset(model):
    record = model.model.norm._polykernel
    record.formula = replace(record.formula, offset=0.0)


def skew_one_gradient(model):
    model.model.layers[0].input_layernorm.weight.register_hook(lambda grad: grad * 1.01)


def skew_all_gradients(model):
    model.model.norm.register_full_backward_hook(lambda module, grads, _: (grads[0] * 1.1,))


@pytest.mark.parametrize(
    ("spoil", "noticed"),
    [
        (forget_offset, {"fp32", "autocast", "bf16"}),
        (skew_all_gradients, {"fp32", "autocast", "bf16"}),
        (skew_one_gradient, {"fp32"}),
    ],
)
def test_the_comparison_notices_a_fault(spoil, noticed, native_device):
    def change(model):
        spoil(polykernel.kernelize(model))
        return model

    assert examine(CASES["gemma"], native_device, bf16=True, change=change).disagreements().keys() == noticed


def test_a_layer_that_runs_its_own_code_is_not_counted(native_device):
    def change(model):
        polykernel.kernelize(model)
        polykernel.restore(model.model.layers[0].self_attn)
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
        model.model.norm.variance_epsilon = 0  # Not a float, as it was when the layer was recognised.
        model.lm_head.register_forward_hook(lambda *_: None)
        return model

    result = examine(CASES["llama"], native_device, bf16=False, change=change)
    assert result.layers == {"rms_norm": (4, 5), "gated_mlp": (1, 2), "rope": (1, 2), "experts": (0, 0)}
    assert not result.fused_loss
