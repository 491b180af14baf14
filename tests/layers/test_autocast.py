"""fp32 weights under autocast: a kernel rounds its result itself, where nothing could see the difference."""

import copy
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from layers.adapters import checkpointed, lora_twins, tokens
from layers.models import WIDTH, Norm, causal_lm, gradients, twins
from torch import nn

import polykernel
from polykernel.layers.rewrite import normed_rope, residual, rope
from polykernel.measure.compare.lora import quantized
from polykernel.ops.norm.operators import add_rms_norm, cast_add_rms_norm
from polykernel.ops.norm.residual import rms_norm_and_input
from polykernel.ops.normed_rope.operators import Operands, Options, cast_rms_norm_rope, rms_norm_rope
from polykernel.ops.rope.operators import cast_rope
from polykernel.ops.rope.operators import rope as plain_rope

llama = pytest.importorskip("transformers.models.llama.modeling_llama")

HALF = torch.bfloat16


@pytest.fixture
def casts(monkeypatch):
    """How often each kernel has rounded."""
    counts = Counter()

    def count(owner, attribute, name):
        function = getattr(owner, attribute)

        def call(*args):
            counts.update([name] * (args[-1] is not None))
            return function(*args)

        monkeypatch.setattr(owner, attribute, call)

    count(residual, "rms_norm_and_input", "norm")
    count(residual, "cast_add_rms_norm", "norm")
    count(rope, "cast_rope", "rope")
    count(normed_rope, "cast_rms_norm_rope", "normed rope")
    return counts


def mixed(model, device, dtype=HALF, **inputs):
    with torch.autocast(torch.device(device).type, dtype):
        return model(**{**tokens(device), **inputs})


def assert_as_accurate(model, eager, device, dtype=HALF, **inputs):
    exact = copy.deepcopy(eager).double()
    truth = gradients(exact, exact(**{**tokens(device), **inputs}).loss)
    ours, its = (gradients(each, mixed(each, device, dtype, **inputs).loss) for each in (model, eager))
    for name in truth.keys() - {"loss"}:
        assert ours[name].dtype is its[name].dtype
        assert (ours[name] - truth[name]).norm() <= 2 * (its[name] - truth[name]).norm(), name


def _norm_and_add(make, dtype):
    args = make(5, 40).to(HALF), make(5, 40), make(40), 1e-6, 0.0, "llama"
    return (cast_add_rms_norm(*args, dtype) if dtype else add_rms_norm(*args)), 1


def _norm_and_input(make, dtype):
    return rms_norm_and_input(make(5, 40), make(40), (1e-6, 1.0, "gemma"), dtype), 1


def _heads(make):
    return [make(2, 3, heads, 16).to(HALF).transpose(1, 2) for heads in (4, 2)]


def _rope(make, dtype):
    args = *_heads(make), make(1, 3, 8), make(1, 3, 8), 1, False
    return (cast_rope(*args, dtype) if dtype else plain_rope(*args)), 2


def _normed_rope(make, dtype):
    operands = Operands(*_heads(make), make(16), make(16), make(1, 3, 16), make(1, 3, 16))
    args = operands, Options(1e-6, 0.0, "llama", 1, False)
    return (cast_rms_norm_rope(*args, dtype) if dtype else rms_norm_rope(*args)), 2


@pytest.mark.parametrize("dtype", [HALF, torch.float16])
@pytest.mark.parametrize("call", [_norm_and_add, _norm_and_input, _rope, _normed_rope])
def test_an_operator_that_rounds_is_the_operator_and_a_cast(device, call, dtype):
    def run(is_fused, twice):
        generator, leaves = torch.Generator().manual_seed(0), []

        def make(*shape):
            leaves.append(torch.randn(shape, generator=generator).to(device).requires_grad_())
            return leaves[-1]

        outputs, rounded = call(make, dtype if is_fused else None)
        assert all(each.dtype is (dtype if is_fused else torch.float32) for each in outputs[:rounded])
        outputs = [*(each.to(dtype) for each in outputs[:rounded]), *outputs[rounded:]]
        upstream = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
        found = torch.autograd.grad(outputs, leaves, upstream, create_graph=twice)
        if twice:
            found = torch.autograd.grad(sum(each.square().sum() for each in found), leaves)
        return outputs, [each.stride() for each in outputs], found

    for twice in (False, True):
        torch.testing.assert_close(run(True, twice), run(False, twice))


@pytest.mark.parametrize(
    ("model_type", "rotation"), [("llama", "rope"), ("mistral", "rope"), ("qwen3", "normed rope")]
)
def test_norms_and_rotations_round(device, casts, model_type, rotation):
    assert_as_accurate(*twins(causal_lm(model_type, layers=1), device), device)
    assert casts == {"norm": 2, rotation: 1}


def test_a_padded_batch_in_fp16(native_device, casts):
    mask = (torch.arange(9) < torch.tensor([[9], [4]])).to(native_device)
    labels = tokens(native_device)["labels"].masked_fill(~mask, -100)
    models = twins(causal_lm("llama", layers=1), native_device)
    assert_as_accurate(*models, native_device, torch.float16, attention_mask=mask.long(), labels=labels)
    assert casts["norm"] >= 2 and casts["rope"] >= 1


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_lora_on_fp32_weights(native_device, casts, is_checkpointed):
    models = lora_twins(causal_lm("llama", layers=1), native_device)
    for model in models:
        checkpointed(model) if is_checkpointed else model.enable_input_require_grads()
    assert_as_accurate(*models, native_device)
    assert casts == {"norm": 2 + 2 * is_checkpointed, "rope": 1 + is_checkpointed}


def test_a_4_bit_layer_gets_fp32_since_its_result_has_that_dtype(casts):
    pytest.importorskip("bitsandbytes")
    base = quantized(causal_lm("llama", layers=1, hidden_size=64, intermediate_size=64, head_dim=16).to(HALF))
    model, _ = lora_twins(base, "cpu")
    for parameter in (each for each in model.parameters() if each.dtype is HALF):
        parameter.data = parameter.data.float()
    model.enable_input_require_grads()
    mixed(model, "cpu").loss.backward()
    assert not casts["norm"]


def test_a_cache_keeps_fp32_keys(native_device, casts):
    models = twins(causal_lm("qwen3", layers=1), native_device)
    ours, its = (mixed(each, native_device, use_cache=True).past_key_values.layers[0].keys for each in models)
    torch.testing.assert_close(ours, its, rtol=1e-2, atol=1e-2)
    assert casts == {"norm": 2}


def test_another_attention_function_gets_fp32(native_device, casts):
    model, _ = twins(causal_lm("llama", layers=1), native_device)
    model.set_attn_implementation("eager")
    mixed(model, native_device)
    assert casts == {"norm": 2}


@pytest.mark.parametrize("path", ["self_attn", "self_attn.k_proj", "mlp", "mlp.up_proj"])
def test_a_hook_sees_fp32(native_device, path):
    model, _ = twins(causal_lm("llama", layers=1), native_device)
    seen = []
    layer = model.model.layers[0].get_submodule(path)
    layer.register_forward_pre_hook(lambda _, a, k: seen.append([*a, *k.values()][0].dtype), with_kwargs=True)
    mixed(model, native_device).loss.backward()
    assert seen == [torch.float32]


def test_a_hook_in_forward_alone_does_not_upset_a_checkpoint(native_device):
    model, _ = twins(checkpointed(causal_lm("llama", layers=1).train()), native_device)
    expected = gradients(model, mixed(model, native_device).loss)
    with model.model.layers[0].mlp.register_forward_hook(lambda *_: None):
        loss = mixed(model, native_device).loss
    torch.testing.assert_close(gradients(model, loss), expected, rtol=0.05, atol=0.02)


class Projects(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, other=None):
        return (self.first(x) + self.second(x)).view(x.shape)


class AlsoAdds(Projects):
    def forward(self, x, other=None):
        return self.first(x) + x


class ReadsTheDtype(Projects):
    def forward(self, x, other=None):
        return self.first(x).to(x.dtype) * 1.001


class SwitchesOff(Projects):
    def forward(self, x, other=None):
        with torch.autocast(x.device.type, enabled=False):
            return self.first(x)


class AddsTheOther(Projects):
    def forward(self, x, other=None):
        return self.first(x) + other


class Decorated(Projects):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x, other=None):
        return self.first(x)


class Wrapped(Projects):
    def forward(*args, **kwargs):
        return Projects.forward(*args, **kwargs)


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Linear(WIDTH, WIDTH))


def compiled():
    return torch.compile(nn.Linear(WIDTH, WIDTH), backend="eager")


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.mix, self.norm, self.inner = nn.Linear(WIDTH, WIDTH), Norm(), inner()

    def forward(self, x):
        x = x + self.mix(x)
        return self.inner(self.norm(x))


class PassesItTwice(Block):
    def forward(self, x):
        normed = self.norm(x + self.mix(x))
        return self.inner(normed, other=normed)


class ReturnsIt(Block):
    def forward(self, x):
        normed = self.norm(x + self.mix(x))
        return self.inner(normed), normed


class ReadsItInTheNextTurn(Block):
    def forward(self, x):
        for turn in range(2):
            with torch.autocast(x.device.type, HALF, enabled=not turn):
                if not turn:
                    normed = self.norm(x + self.mix(x))
                result = self.mix(normed)
        return result


class Loops(Block):
    def forward(self, x):
        for _ in range(2):
            normed = self.norm(x + self.mix(x))
            x = x + self.inner(normed)
        return x


def _outputs(models, device):
    x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    with torch.autocast(x.device.type, HALF):
        return [model(x) for model in models]


@pytest.mark.parametrize(
    ("block", "inner", "rounds"),
    [
        (Block, Projects, True),
        *((Block, inner, False) for inner in (AlsoAdds, ReadsTheDtype, SwitchesOff, Decorated)),
        (PassesItTwice, AddsTheOther, False),
        (ReturnsIt, Projects, False),
        *((Block, inner, False) for inner in (Wrapped, compiled)),
        (ReadsItInTheNextTurn, Projects, False),
        (Loops, Projects, 2),
    ],
)
def test_only_a_result_that_linear_layers_alone_read_is_rounded(native_device, casts, block, inner, rounds):
    torch.testing.assert_close(*_outputs(twins(block(inner), native_device), native_device))
    assert casts["norm"] == rounds


class Quantized(torch.Tensor):
    """Its product has the input's dtype."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor).to(args[0].dtype) if func is nn.functional.linear else result


@pytest.mark.parametrize("change", ["class", "code", "forward", "child", "script", "layer", "weight"])
def test_a_change_after_kernelize_is_followed(native_device, casts, monkeypatch, change):
    models = twins(Block(Projects), native_device)
    if change == "class":
        monkeypatch.setattr(Projects, "forward", AlsoAdds.forward)
    elif change == "code":
        monkeypatch.setattr(Projects.forward, "__code__", AlsoAdds.forward.__code__)
    for model in models:
        if change == "forward":
            model.inner.forward = torch.sin
        elif change == "child":
            model.inner = nn.Tanh()
        elif change == "script":
            torch.manual_seed(0)
            model.inner = scripted().to(native_device)
        elif change == "weight":
            model.inner.first.weight = nn.Parameter(model.inner.first.weight.detach().as_subclass(Quantized))
        elif change == "layer":
            model.inner.second = nn.Identity()
    torch.testing.assert_close(*_outputs(models, native_device))
    assert not casts


@polykernel.use_kernel_forward_from_hub("Projection")
class Marked(nn.Linear):
    pass


class AddsItsInput(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) + x


class Repository:
    def load(self):
        return AddsItsInput


def test_a_mapped_linear_layer_gets_fp32(native_device, casts):
    model = Block(Projects)
    model.inner.first = Marked(WIDTH, WIDTH)
    with polykernel.use_kernel_mapping({"Projection": {torch.device(native_device).type: Repository()}}):
        model, eager = twins(model, native_device)
    eager.inner.first.forward = AddsItsInput.forward.__get__(eager.inner.first)
    torch.testing.assert_close(*_outputs((model, eager), native_device))
    assert not casts


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.implementation, self.project = "sdpa", nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask=None, **kwargs):
        heads = self.project(x)[None, None]
        q, k = llama.apply_rotary_pos_emb(heads, heads * 2, x[None].cos(), x[None].sin())
        attend = llama.ALL_ATTENTION_FUNCTIONS.get_interface(self.implementation, None)
        return attend(self, q, k, heads, mask, **kwargs)[0]


class NamesItLater(Attends):
    def forward(self, x):
        heads = self.project(x)[None, None]
        q, k = llama.apply_rotary_pos_emb(heads, heads * 2, x[None].cos(), x[None].sin())
        name = self.implementation
        attend = llama.ALL_ATTENTION_FUNCTIONS.get_interface(name, None)
        return attend(self, q, k, heads, None)[0]


@pytest.mark.parametrize(("block", "rounds"), [(Attends, True), (NamesItLater, False)])
def test_the_attention_is_looked_up_early_only_where_it_can_be(native_device, casts, block, rounds):
    torch.testing.assert_close(*_outputs(twins(block(), native_device), native_device))
    assert casts["rope"] == rounds


def test_a_bias_among_the_keywords_is_masked_as_in_fp32(native_device):
    options = {"position_bias": torch.zeros(1, 1, 3, 3, device=native_device)}
    options["mask"] = torch.ones_like(options["position_bias"], dtype=torch.bool).tril(-1)
    models = [partial(model, **options) for model in twins(Attends(), native_device)]
    torch.testing.assert_close(*_outputs(models, native_device), equal_nan=True)


def test_restore_ends_it(native_device, casts):
    model, _ = twins(causal_lm("llama", layers=1), native_device)
    mixed(polykernel.restore(model), native_device)
    assert not casts
