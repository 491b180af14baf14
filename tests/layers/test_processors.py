"""The attention processors of diffusers: their rotations, and the norms that feed those."""

import copy
import pickle
from itertools import permutations

import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.attention_processor import Attention, CogVideoXAttnProcessor2_0
from diffusers.models.transformers import transformer_flux as flux
from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import polykernel

WIDTH, HEADS, HEAD, IMAGE, TEXT = 32, 2, 16, 3, 2
SIZES = {"heads": HEADS, "dim_head": HEAD}


def pair(*shape):
    return torch.randn(shape), torch.randn(shape)


def flux_double():
    attention = flux.FluxAttention(WIDTH, **SIZES, added_kv_proj_dim=WIDTH, bias=True)
    return attention, True, {"image_rotary_emb": pair(TEXT + IMAGE, HEAD)}


def flux_single():
    return flux.FluxAttention(WIDTH, **SIZES, pre_only=True), False, {"image_rotary_emb": pair(IMAGE, HEAD)}


def wan():
    attention = WanAttention(WIDTH, **SIZES, processor=WanAttnProcessor())
    return attention, False, {"rotary_emb": pair(1, IMAGE, 1, HEAD)}


def qwen_image():
    streams = {"added_kv_proj_dim": WIDTH, "context_pre_only": False}
    attention = Attention(
        WIDTH, **SIZES, **streams, qk_norm="rms_norm", processor=QwenDoubleStreamAttnProcessor2_0()
    )
    tables = tuple(torch.randn(tokens, HEAD // 2, dtype=torch.complex64) for tokens in (IMAGE, TEXT))
    return attention, True, {"image_rotary_emb": tables}


def cogvideo():
    """It imports its function, and overwrites the queries with their rotation."""
    attention = Attention(WIDTH, **SIZES, qk_norm="layer_norm", processor=CogVideoXAttnProcessor2_0())
    return attention, True, {"image_rotary_emb": pair(IMAGE, HEAD)}


class Case:
    def __init__(self, build, device="cpu", dtype=torch.float32, change=lambda module: module):
        torch.manual_seed(0)
        self.untouched, has_text, options = build()
        for parameter in self.untouched.parameters():
            nn.init.normal_(parameter, std=0.2 if parameter.dim() > 1 else 1.0)
        self.untouched = change(self.untouched).to(device, dtype)
        self.module = polykernel.kernelize(copy.deepcopy(self.untouched))
        self.options = {name: tuple(each.to(device) for each in value) for name, value in options.items()}
        shapes = [(2, tokens, WIDTH) for tokens in (IMAGE, TEXT)[: 1 + has_text]]
        self.inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]

    def results(self, module, call=None):
        output = (module if call is None else call)(*self.inputs, **self.options)
        output = torch.cat(output, 1) if isinstance(output, tuple) else output
        wanted = [*self.inputs, *(each for each in module.parameters() if each.requires_grad)]
        return output, *torch.autograd.grad(output.float().sin().sum(), wanted, materialize_grads=True)

    def check(self, call=None):
        expected = self.results(self.untouched)
        torch.testing.assert_close(self.results(self.module, call), expected, rtol=1e-3, atol=1e-3)

    def on_both(self, change):
        return [change(module) for module in (self.module, self.untouched)]

    @property
    def entry(self):
        return next(each for each in polykernel.report(self.module).replaced if each.kind == "rope")


@pytest.fixture
def fused(monkeypatch):
    """For each call of the fused norm and rotation, whether it joined two parts."""
    from polykernel.layers.rewrite import joined_rope

    found, operator = [], joined_rope.joined_rms_norm_rope
    counted = lambda *args: found.append(args[2] is not None) or operator(*args)  # noqa: E731
    monkeypatch.setattr(joined_rope, "joined_rms_norm_rope", counted)
    return found


@pytest.mark.parametrize(
    ("build", "rotations", "joins"),
    [
        (flux_double, 2, [True] * 2),
        (flux_single, 2, [False] * 2),
        (qwen_image, 4, [False] * 4),
        (wan, 2, []),
        (cogvideo, 2, []),
    ],
)
def test_as_eager(build, rotations, joins, native_device, fused):
    case = Case(build, native_device)
    case.check()
    assert (case.entry.calls, case.entry.fallbacks, fused) == (rotations, {}, joins)
    exact = case.results(case.untouched)
    case.on_both(nn.Module.bfloat16)
    case.inputs = [x.detach().bfloat16().requires_grad_() for x in case.inputs]
    ours, theirs = (torch.cat([x.flatten() for x in each]) for each in case.on_both(case.results))
    exact = torch.cat([x.flatten() for x in exact])
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    assert (case.entry.calls, fused) == (2 * rotations, 2 * joins)


def test_on_every_backend(device, fused):
    Case(flux_double, device).check()
    assert fused == [True] * 2


def test_without_tables_the_norms_still_run(fused):
    case = Case(flux_double)
    case.options = {}
    case.check()
    assert not fused
    assert [each.calls for each in polykernel.report(case.module).replaced] == [0, 1, 1, 1, 1]


class Doubling(flux.FluxAttnProcessor):
    def __call__(self, attn, hidden_states, text=None, mask=None, image_rotary_emb=None):
        return 2 * super().__call__(attn, hidden_states, text, mask, image_rotary_emb)


def test_a_later_processor_takes_effect(monkeypatch):
    case = Case(flux_single)
    case.on_both(lambda module: module.set_processor(Doubling()))
    case.check()
    assert (case.entry.calls, case.entry.fallbacks) == (
        0,
        {"its processor has other code than at kernelize": 1},
    )
    case.on_both(lambda module: module.set_processor(flux.FluxAttnProcessor()))
    case.check()
    assert case.entry.calls == 2
    case.module.processor._attention_backend = "no such backend"
    with pytest.raises(ValueError, match="no such backend"):
        case.results(case.module)
    monkeypatch.setattr(flux.FluxAttnProcessor, "__call__", lambda *_: "patched")
    assert case.module(*case.inputs) == "patched"


@pytest.mark.parametrize(("build", "home"), [(flux_double, flux), (cogvideo, embeddings)])
def test_a_patched_rotation_takes_effect(build, home, monkeypatch):
    case = Case(build)
    monkeypatch.setattr(home, "apply_rotary_emb", lambda x, *_, **__: 2 * x)
    case.check()
    assert case.entry.calls == 0


@pytest.mark.parametrize("name", ["norm_q", "norm_added_q", "norm_added_k"])
def test_hooks_on_the_norms_fire(name):
    case = Case(flux_double)
    case.on_both(lambda module: getattr(module, name).register_forward_hook(lambda _, x, y: y + x[0]))
    case.check()
    assert case.entry.calls == 2


def test_norms_that_differ_are_not_joined(fused):
    case = Case(flux_double)
    case.on_both(lambda module: setattr(module.norm_added_q, "eps", 0.5))
    case.check()
    assert fused == [True]


def test_learned_tables_get_their_gradients(fused):
    case = Case(flux_double)
    tables = [each.requires_grad_() for each in case.options["image_rotary_emb"]]
    run = lambda module: module(*case.inputs, **case.options)[0].sin().sum()  # noqa: E731
    torch.testing.assert_close(
        *case.on_both(lambda m: torch.autograd.grad(run(m), tables)), rtol=1e-3, atol=1e-3
    )
    assert fused == [True] * 2


def with_lora(module):
    config = LoraConfig(r=2, target_modules=["to_q", "to_k", "add_q_proj"], init_lora_weights=False)
    return inject_adapter_in_model(config, module)


def with_one_projection(module):
    module.fuse_projections()
    return module


@pytest.mark.parametrize("change", [with_lora, with_one_projection])
def test_other_projections(change, fused):
    Case(flux_double, change=change).check()
    assert fused == [True] * 2


def test_checkpointed_and_under_autocast(fused):
    case = Case(flux_double)
    case.check(lambda *args, **options: checkpoint(case.module, *args, **options, use_reentrant=False))
    assert fused == [True] * 4
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = case.on_both(lambda module: module(*case.inputs, **case.options)[0])
    assert ours.dtype == theirs.dtype
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    assert case.entry.calls == 6


def test_copies_and_pickles(fused):
    case = Case(flux_single)
    for clone in (copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))):
        case.module = clone(case.module)
        case.check()
    polykernel.restore(case.module)
    case.check()
    assert len(fused) == 4


@pytest.mark.slow
@pytest.mark.parametrize("build", [flux_double, wan, qwen_image])
def test_compiled_and_exported(build, native_device):
    case = Case(build, native_device)
    compiled = torch.compile(case.module, fullgraph=True, backend="aot_eager")
    case.check(compiled)
    program = torch.export.export(case.module, tuple(case.inputs), case.options)
    assert "polykernel.rope" in str(program)
    expected = case.untouched(*case.inputs, **case.options)
    torch.testing.assert_close(program.module()(*case.inputs, **case.options), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_compiled_code_follows_a_later_processor():
    case = Case(flux_single)
    compiled = torch.compile(case.module, fullgraph=True, backend="aot_eager")
    case.check(compiled)
    case.on_both(lambda module: module.set_processor(Doubling()))
    case.check(compiled)


class Streams(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(HEAD), nn.RMSNorm(HEAD)


class AlongHeads(Streams):
    def forward(self, a, b, tables):
        joined = torch.cat([self.first(a), self.second(b)], dim=2)
        return embeddings.apply_rotary_emb(joined, tables, sequence_dim=1)


class AlsoReturned(Streams):
    def forward(self, a, b, tables):
        a = self.first(a)
        return embeddings.apply_rotary_emb(torch.cat([a, self.second(b)], 2), tables, sequence_dim=1), a


class WritesBetween(Streams):
    def forward(self, a, b, tables):
        normed = self.first(a := a + b)
        a.mul_(b)
        return embeddings.apply_rotary_emb(normed, tables, sequence_dim=1)


class WritesAfterwards(Streams):
    def forward(self, a, b, tables):
        turned = embeddings.apply_rotary_emb(self.first(a := a + b), tables, sequence_dim=1)
        return turned + a.zero_()


@pytest.mark.parametrize("cls", [AlongHeads, AlsoReturned, WritesBetween])
def test_norms_that_cannot_be_put_off(cls, fused):
    inputs = *pair(2, 3, 2, HEAD), pair(3, HEAD)
    torch.testing.assert_close(polykernel.kernelize(cls())(*inputs), cls()(*inputs), rtol=1e-4, atol=1e-4)
    assert not fused


def test_the_norms_input_may_be_overwritten_before_backward(fused):
    a, b, tables = (
        torch.randn(2, 3, 2, HEAD).bfloat16().requires_grad_(),
        torch.randn(HEAD).bfloat16(),
        pair(3, HEAD),
    )
    modules = polykernel.kernelize(WritesAfterwards().bfloat16()), WritesAfterwards().bfloat16()
    ours, theirs = (torch.autograd.grad(module(a, b, tables).float().sum(), a)[0] for module in modules)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert fused == [False]


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Rotating(nn.Module):
    def forward(self, x, cos, sin):
        return rotated(x, cos, sin)


def test_a_rotation_keeps_any_order_in_memory(native_device):
    model, tables = polykernel.kernelize(Rotating()), torch.randn(2, 1, 5, 1, 8, device=native_device)
    for order in permutations(range(4)):
        x = torch.empty_permuted((2, 5, 3, 8), order, device=native_device).normal_()
        torch.testing.assert_close(model(x, *tables), rotated(x, *tables), check_stride=True)
    assert polykernel.report(model).replaced[0].calls
