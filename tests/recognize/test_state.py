"""A formula holds only while all that it took as fixed does, and recognition itself changes nothing."""

import copy
import gc
import pickle
import random
import signal
import sys
import threading
import warnings
import weakref
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from recognize.look_alikes import KINDS, inputs, write
from recognize.test_layers import LOOK_ALIKES, WIDTH, layer, recognize, rms, stateless
from recognize.test_rotary import rotary, whole
from torch import nn
from torch.nn import functional as F

import polykernel
from polykernel.layers.marks import function_behind
from polykernel.layers.rewrite.source import source_of
from polykernel.recognize import Norm, Recognizer, Rope, Unrecognized, facts_hold, probe

TABLE, ACT2FN = {"act": F.silu}, None


def llama_like():
    return layer(lambda s, x: s.g * rms(x.float(), s.e).to(x.dtype))


@pytest.mark.parametrize(
    ("make", "owner", "name"),
    [
        (llama_like, torch, "rsqrt"),
        (llama_like, torch.Tensor, "mean"),
        (llama_like, torch.Tensor, "__mul__"),
        (nn.SiLU, F, "silu"),
        (nn.SiLU, torch._C._nn, "silu"),
        (lambda: nn.LayerNorm(WIDTH), F, "layer_norm"),
        (lambda: nn.LayerNorm(WIDTH), torch, "layer_norm"),
    ],
)
def test_a_patch_of_torch(make, owner, name, monkeypatch):
    formula = recognize(module := make())
    assert facts_hold(module, formula)
    original, seen = getattr(owner, name), []
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *args, **kwargs: seen.append(1) or original(*args, **kwargs))
        assert not facts_hold(module, formula) and not facts_hold(module, formula)
        assert isinstance(recognize(module), Unrecognized)
    assert facts_hold(module, formula)


def test_an_entry_of_a_table(monkeypatch):
    formula = recognize(module := stateless(lambda s, x: TABLE["act"](x)))
    assert facts_hold(module, formula)
    monkeypatch.setitem(TABLE, "act", F.gelu)
    assert not facts_hold(module, formula)


def test_an_object_that_is_only_tested_for():
    module = layer(lambda s, x: x if s.extra is None else rms(x, s.e) * s.g, extra=SimpleNamespace())
    formula = recognize(module)
    assert facts_hold(module, formula)
    module.extra = None
    assert not facts_hold(module, formula)


def test_a_property_that_hides_the_weight():
    formula = recognize(module := llama_like())
    type(module).g = property(lambda self: 2 * self._parameters["g"])
    assert not facts_hold(module, formula)


@pytest.mark.parametrize(
    ("eps", "is_free"),
    [
        (lambda s, x: s.e, True),
        (lambda s, x: max(s.e, 1e-7) if s.training else s.e, False),
        (lambda s, x: s.e if x.dtype == torch.float32 else 1e-5, False),
        (lambda s, x: s.e if s.g.dtype != torch.float16 else max(s.e, 1e-7), False),
    ],
)
@pytest.mark.parametrize("gated", [False, True])
def test_eps_may_change_only_if_every_mode_and_dtype_follows_it(eps, is_free, gated):
    def plain(s, x):
        return s.g * rms(x.float(), eps(s, x)).to(x.dtype)

    formula = recognize(module := layer((lambda s, x, gate: plain(s, x) * F.silu(gate)) if gated else plain))
    assert facts_hold(module, formula)
    module.e = 1e-9
    assert facts_hold(module, formula) == is_free


def test_the_eps_of_the_default_dtype():
    assert "default dtype" in recognize(layer(lambda s, x: rms(x, torch.finfo().eps) * s.g)).reason
    assert isinstance(recognize(layer(lambda s, x: rms(x, torch.finfo(torch.float).eps) * s.g)), Norm)


def test_a_class_that_is_tested_for_and_then_swapped():
    class Special(nn.Module):
        pass

    tests, plain = layer(lambda s, x: x if isinstance(s, Special) else rms(x, s.e) * s.g), llama_like()
    for module, holds in ((tests, False), (plain, True)):
        assert facts_hold(module, formula := recognize(module))
        module.__class__ = type("Swapped", (type(module), Special), {})
        assert facts_hold(module, formula) == holds


def test_dtypes_may_be_compared_by_identity():
    def forward(self, x):
        dtype, normed = x.dtype, rms(x.float(), self.e)
        return self.g * (normed.to(dtype) if normed.dtype is not dtype else normed)

    def with_tensors(self, x):
        return self.g * rms(x, self.e) if (self.g if x.is_floating_point() else x.dtype) is not x else x

    assert recognize(layer(forward)).dtypes == recognize(llama_like()).dtypes
    assert "identity" in recognize(layer(with_tensors)).reason


def test_a_tensor_that_only_steers():
    assert "self.b" in recognize(layer(lambda s, x: rms(x.to(s.b.dtype), s.e) * s.g)).reason


def test_groups_that_follow_the_length():
    def forward(self, x):
        return rms(x.unflatten(-1, (1 + x.shape[0] // 512, -1)), self.e).flatten(-2) * self.g

    assert "shape" in recognize(layer(forward)).reason


def test_transformers_helpers_and_tables(monkeypatch):
    gemma = pytest.importorskip("transformers.models.gemma.modeling_gemma")
    norm, gated = gemma.GemmaRMSNorm(WIDTH), stateless(lambda s, x: ACT2FN["silu"](x))
    monkeypatch.setitem(globals(), "ACT2FN", gemma.ACT2FN)
    rope = Recognizer().rope(function_behind(gemma.apply_rotary_pos_emb), (), {})
    rope = copy.deepcopy(rope)
    checks = [(norm, recognize(norm)), (gated, recognize(gated)), (None, rope)]
    assert [facts_hold(*check) for check in checks] == [True] * 3
    monkeypatch.setattr(gemma.GemmaRMSNorm, "_norm", lambda self, x: x)
    monkeypatch.setattr(gemma, "rotate_half", lambda x: x)
    silu = dict.get(gemma.ACT2FN, "silu")
    gemma.ACT2FN["silu"] = nn.Tanh
    try:
        assert [facts_hold(*check) for check in checks] == [False] * 3
    finally:
        gemma.ACT2FN["silu"] = silu


LOADED = """
import collections, pickle, torch
from support.counting import counting
parts, tensors = pickle.load(open(path, "rb"))
layers = [layer for part in parts for layer in pickle.loads(part)]
source = __import__(name)
def kernel_calls():
    found = []
    for layer, each in zip(layers, tensors):
        with counting(collections.Counter()) as calls:
            torch.testing.assert_close(layer(*each), type(layer).forward(layer, *each))
        found.append(bool(calls))
    return found
source.GAIN = 2.0
result = [kernel_calls()]
source.GAIN = 1.0
result.append(kernel_calls())
source.scaled = lambda x, factor: -x
result.append(kernel_calls())
"""


def test_the_checks_are_right_in_another_process(tmp_path, forker):
    source = write(tmp_path, random.Random(0), "GAIN")
    layers = copy.deepcopy([polykernel.kernelize(getattr(source, kind)()) for kind in KINDS])
    picklers = [import_module(name) for name in ("pickle", "dill", "cloudpickle") if find_spec(name)]
    parts = [pickler.dumps(layers) for pickler in picklers]
    stored = pickle.dumps((parts, [inputs(kind, "cpu", 9) for kind in KINDS] * len(parts)))
    (path := tmp_path / "layers.pkl").write_bytes(stored)
    counts = forker.run(
        LOADED, first_on_path=[tmp_path, Path(__file__).parents[1]], path=path, name=source.__name__
    )
    assert counts == [[ran] * len(KINDS) * len(parts) for ran in (False, True, False)]


def process_state():
    stance = torch._dynamo.eval_frame._stance.stance
    return stance, list(warnings.filters), torch.is_grad_enabled(), torch._C._len_torch_function_stack()


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_process_is_as_it_was_meanwhile_and_afterwards(interrupted, monkeypatch, request):
    # A shell's background job ignores the signal.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    recognize(llama_like())
    trace, states = probe.Probe.trace, []

    def watched(*args, **kwargs):
        states.append(process_state()[:2])
        if interrupted and len(states) == 2:
            signal.raise_signal(signal.SIGINT)
        return trace(*args, **kwargs)

    monkeypatch.setattr(probe.Probe, "trace", watched)
    with torch.no_grad():
        before = process_state()
        if interrupted:
            with pytest.raises(KeyboardInterrupt):
                recognize(llama_like())
        else:
            assert isinstance(recognize(llama_like()), Norm)
        assert process_state() == before
    assert states and all(state == before[:2] for state in states)


def test_two_threads_at_once():
    module, found = llama_like(), []
    threads = [threading.Thread(target=lambda: found.append(recognize(module))) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert found == [recognize(module)] * 2 and isinstance(found[0], Norm)


def test_nothing_warns():
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(recognize(nn.RMSNorm(WIDTH)).dtypes) == 9
    finally:
        torch.set_warn_always(False)
    assert [str(warning.message) for warning in caught] == []


def test_reading_a_source_again_neither_warns_nor_hides_other_warnings(tmp_path, monkeypatch):
    source = write(tmp_path, random.Random(0), "1.0")
    with open(source.__file__, "a") as file:
        file.write('PATTERN = "\\d"\n')
    del sys.modules[source.__name__]  # Hypothesis parses all of those.
    layer = source.Gated()

    def compile_and_warn(*args, **kwargs):
        warnings.warn("from elsewhere", stacklevel=1)
        return compile(*args, **kwargs)

    with warnings.catch_warnings(record=True) as caught, monkeypatch.context() as patch:
        warnings.simplefilter("always")
        patch.setitem(source_of.__globals__, "compile", compile_and_warn)
        filters = list(warnings.filters)
        source_of(type(layer).forward)
        assert warnings.filters == filters
    assert {str(warning.message) for warning in caught} == {"from elsewhere"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_default_dtype_does_not_matter(dtype):
    modules, function = [llama_like(), nn.LayerNorm(WIDTH), nn.GELU()], rotary(whole)

    def formulas():
        return [*map(recognize, modules), Recognizer().rope(function, (), {})]

    expected = formulas()
    torch.set_default_dtype(dtype)
    try:
        assert formulas() == expected
    finally:
        torch.set_default_dtype(torch.float32)
    assert isinstance(expected[0], Norm) and isinstance(expected[-1], Rope)


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", ["", *LOOK_ALIKES])
def test_a_module_is_freed_as_soon_as_it_is_dropped(name, no_collections):
    module = layer(LOOK_ALIKES[name][0]) if name else llama_like()
    references = weakref.ref(module), weakref.ref(module.g)
    found = recognize(module)
    del module
    assert [reference() for reference in references] == [None, None], found
