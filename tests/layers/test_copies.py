"""Copies of a kernelized model, and its lifetime."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from layers.models import WIDTH, Block, Norm, assert_agree, causal_lm, mixture, twins

import polykernel


@pytest.fixture
def no_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_shallow_copy_runs_on_its_own_attributes(calls):
    model, untouched = twins(Norm())
    shallow, expected = copy.copy(model), copy.copy(untouched)
    shallow.tiny = expected.tiny = 1.0
    x = torch.randn(3, WIDTH)
    torch.testing.assert_close([shallow(x), model(x)], [expected(x), untouched(x)])
    assert calls == {"rms_norm": 2}
    assert [polykernel.report(each).replaced[0].calls for each in (model, shallow)] == [1, 1]


def test_a_shallow_copy_of_a_parent_calls_its_own_children(calls):
    models = twins(Block())
    copies = [copy.copy(model) for model in models]
    for each in copies:
        each._modules = {**each._modules, "mix": torch.nn.Tanh()}
    assert_agree(*copies)
    assert calls["add_rms_norm"] == 1


def test_a_shallow_copy_of_a_language_model_has_its_own_settings():
    models = twins(causal_lm("gemma2", layers=1))
    copies = [copy.copy(model) for model in models]
    for each in copies:
        each.config = copy.copy(each.config)
        each.config.final_logit_softcapping = 0.5
    assert_agree(*copies)
    assert_agree(*models)


COPIES = {
    "original": lambda model: model,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "kernelized again": polykernel.kernelize,
    "restored": polykernel.restore,
}


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("build", [lambda: causal_lm("qwen3", 1), lambda: mixture("mixtral", layers=1)])
def test_the_weights_are_freed_with_the_model(no_gc, build, duplicate):
    model, tokens = duplicate(polykernel.kernelize(build())), torch.arange(3, 9)[None]
    model(tokens, labels=tokens).loss.backward()
    polykernel.report(model)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    assert [weight() is None for weight in weights] == [True] * len(weights)


def test_a_forward_outlives_its_model(no_gc, calls):
    model, untouched = twins(Block())
    forward, weight, x = model.forward, weakref.ref(model.mix.weight), torch.randn(2, WIDTH)
    assert inspect.signature(forward) == inspect.signature(untouched.forward)
    assert forward.__self__.mix is model.mix
    del model
    torch.testing.assert_close(forward(x), untouched(x))
    assert calls["add_rms_norm"] == 1
    del forward
    assert weight() is None


def test_a_model_saved_after_its_class_was_patched_does_not_get_the_old_kernel(monkeypatch):
    model = polykernel.kernelize(Norm())
    monkeypatch.setattr(Norm, "forward", lambda self, x: x + 1)
    with pytest.warns(UserWarning, match="code has changed"):
        model = pickle.loads(pickle.dumps(model))
    assert torch.equal(model(torch.zeros(WIDTH)), torch.ones(WIDTH))


@pytest.mark.filterwarnings("ignore")
def test_tracing_a_forward():
    (model, untouched), x = twins(Block()), torch.randn(2, WIDTH)
    assert isinstance(model.forward.__self__, Block)
    torch.testing.assert_close(torch.jit.trace(model.forward, x)(2 * x), untouched(2 * x))


class CopiedByHand(Norm):
    def __copy__(self):
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other


class WithTupleState(Norm):
    def __getstate__(self):
        return 1, vars(self)

    def __setstate__(self, state):
        vars(self).update(state[1])


@pytest.mark.filterwarnings("ignore:kernelize replaced nothing")
@pytest.mark.parametrize("cls", [CopiedByHand, WithTupleState])
def test_a_class_with_its_own_way_to_be_copied(cls):
    copies, x = [copy.copy(model) for model in twins(cls())], torch.randn(3, WIDTH)
    for each in copies:
        each.tiny = 1.0
    torch.testing.assert_close(*(each(x) for each in copies))


def test_a_model_that_only_its_method_refers_to_keeps_its_kernels(no_gc):
    model = polykernel.kernelize(causal_lm("llama")).train()
    ids = torch.arange(8)[None]
    model(input_ids=ids, labels=ids)
    assert [each.calls for each in polykernel.report(model).replaced if each.kind == "loss"] == [1]
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None
