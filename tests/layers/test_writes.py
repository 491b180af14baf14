"""Code that writes to a tensor in place, before, between or after the operations that are fused."""

import operator
import random
import runpy
from functools import reduce

import pytest
import torch
from layers.models import MLP, WIDTH, Block, Norm, assert_agree, causal_lm, twins
from layers.test_fusion import turn
from layers.test_projections import Layer, nodes
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from polykernel import kernelize, report
from polykernel.ops.lora import FusedProducts


def scribble(tensor):
    tensor.data.mul_(-1.5)
    return tensor


class Scribbling(nn.Linear):
    def forward(self, x):
        return super().forward(scribble(x))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.scribbling, self.same, self.relu = Scribbling(WIDTH, WIDTH), nn.Identity(), nn.ReLU(inplace=True)
        self.act, self.q_norm, self.k_norm = nn.SiLU(), Norm(8), Norm(8)


ALIASES = ["h", "h[:]", "h.view_as(h)", "self.same(h)", "h.detach()"]
GATES = ["h", "alias", "self.a(h)", "self.same(h)", "h.view_as(h)"]
OTHERS = [
    *("alias", "self.b(h)", "self.b(alias)", "self.scribbling(alias)", "self.relu(alias)", "scribble(alias)"),
    *("F.hardtanh(alias, inplace=True)", "F.silu(alias, True)", "torch.neg(alias, out=alias)"),
    *("alias.data.mul_(2)", "alias.mul_(2)", "(self.b(h) + scribble(weight).sum())"),
]
MLPS = [
    "return {act}({gate}) * {other}",
    "return {other} * {act}({gate})",
    "g = {act}({gate})\nu = {other}\nreturn self.c(g * u)",
    "g = {act}({gate})\nreturn {other} + g * self.b(h)",
    "u = self.b(h)\nw = {other}\nreturn {act}(self.c(h)) * u + w",
    "g, u = h.chunk(2, dim=-1)\nreturn ({other})[..., :8] + {act}(g) * u",
]
ATTENTION = """\
q = self.q_norm({gate}.view(2, 3, 2, 8)).transpose(1, 2)
k = self.k_norm({key}.view(2, 3, 2, 8)).transpose(1, 2)
v = {value}
q, k = turn(q, k, {table}, x[..., 8:])
return (q * k).sum(1).repeat(1, 1, 2) + v + self.c(h)"""


def look_alike(draw):
    parts = {"act": draw(["self.act", "F.silu", "F.gelu"]), "gate": draw(GATES), "other": draw(OTHERS)}
    parts |= {"key": draw(["self.b(h)", *GATES]), "value": draw(["self.b(h)", "self.c(x)", parts["other"]])}
    parts["table"] = draw(["x[..., :8]", "x[..., :8]", f"({parts['other']})[..., :8]"])
    body = draw([*MLPS, *[ATTENTION] * 3]).format(**parts)
    lines = ["h = self.first(x)", f"alias = {draw(ALIASES)}", "weight = self.c.weight", *body.splitlines()]
    return "    def forward(self, x):\n" + "".join(f"        {line}\n" for line in lines)


def results(model, differentiates):
    x = torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(0)).to(model.a.weight)
    with torch.set_grad_enabled(differentiates):
        output = model(x)
    if not differentiates:
        return output
    return output, torch.autograd.grad(output.sum(), model.first.weight, allow_unused=True)


def test_random_look_alikes(native_device, tmp_path, calls):
    draw = random.Random(0).choice
    sources = [f"class Case{index}(Parts):\n{look_alike(draw)}" for index in range(120)]
    (path := tmp_path / "cases.py").write_text("\n".join(sources))
    classes = runpy.run_path(
        str(path), {"Parts": Parts, "F": F, "torch": torch, "turn": turn, "scribble": scribble}
    )
    models = twins(nn.ModuleList(classes[f"Case{index}"]() for index in range(len(sources))), native_device)
    for source, *pair in zip(sources, *models, strict=True):
        hooked = draw([None, None, "b", "c"])
        for model in pair if hooked else ():
            getattr(model, hooked).register_forward_pre_hook(lambda _, args: scribble(args[0]))
        torch.testing.assert_close(
            *(results(model, False) for model in pair), rtol=1e-3, atol=1e-3, msg=source
        )
        try:
            expected = results(pair[1], True)
        except RuntimeError:  # Autograd forbids the write.
            continue
        found = results(pair[0], True)
        # After a write through `.data`, even eager's gradients are not those of its result.
        compared = 1 if hooked or "scribbl" in source or ".data" in source else 2
        torch.testing.assert_close(found[:compared], expected[:compared], rtol=1e-3, atol=1e-3, msg=source)
    assert min(calls[name] for name in ("swiglu", "geglu", "rms_norm_rope", "rope")) > 0


def copies(output):
    return sum(type(node).__name__ == "CloneBackward0" for node in nodes(output))


@pytest.mark.parametrize("lora", [False, True])
def test_a_real_model_makes_no_copy(native_device, calls, lora, monkeypatch):
    gate = FusedProducts.gate  # On a GPU, it takes the activation's place.
    monkeypatch.setattr(FusedProducts, "gate", lambda *args: calls.update(["swiglu"]) or gate(*args))
    model = causal_lm("qwen3", layers=1)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))
    model, untouched = twins(model.bfloat16(), native_device)
    tokens = torch.randint(3, 64, (2, 7), device=native_device)
    assert copies(model(tokens).logits) <= copies(untouched(tokens).logits)
    assert (calls["rms_norm_rope"], calls["swiglu"]) == (1, 1)


@pytest.mark.parametrize("how", ["tensor parallel", "fsdp"])
def test_the_hooks_of_torch_distributed_cost_no_copy(calls, how):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model, untouched = twins(MLP())
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        for layer in (model.gate, model.up):
            fully_shard(layer, mesh=mesh) if how == "fsdp" else parallelize_module(
                layer, mesh, ColwiseParallel()
            )
        output = model(x := torch.randn(2, WIDTH))
    finally:
        distributed.destroy_process_group()
    torch.testing.assert_close(output, untouched(x))
    assert (copies(output), calls["swiglu"]) == (0, 1)


def test_projections_of_unknown_code_keep_the_gated_product(native_device, calls):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = MLP()
    model.gate, model.up = Doubling(WIDTH, 24), Doubling(WIDTH, 24)
    assert_agree(*twins(model, native_device))
    assert calls == {"swiglu": 1}


def test_a_factor_may_be_overwritten_where_eager_does_not_save_it(native_device):
    def forward(self, x):
        gate, up = self.gate(x).detach(), self.up(x)
        product = self.act(gate) * up
        up += 1
        return product + up

    assert_agree(*twins(type("Custom", (MLP,), {"forward": forward})(), native_device))


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(), MLP()

    def forward(self, x):
        return self.mlp(self.norm(x))


class Sum(Block):
    def forward(self, x):
        total = x + self.mix(x)
        return total, self.norm(total)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.relu, self.sum = nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), Sum()
        self.block = nn.Sequential(nn.Identity(), nn.Sequential(Branch()))
        self.blocks = nn.ModuleList([Branch(), Branch()])

    def helper(self, x):
        x += self.block(x)
        return x


def in_a_grandparent(self, x):
    x = self.first(x)
    x += self.block(x)
    return x


def in_a_loop(self, x):
    x = self.first(x)
    for block in self.blocks:
        x += block(x)
    return x


def in_the_next_round(self, x):
    x, total = self.first(x), 0
    for index in range(2):
        x[0] *= 2
        total = total + self.blocks[index](x.view(-1, WIDTH))
    return total


def in_a_method(self, x):
    return self.helper(self.first(x))


def in_a_sibling(self, x):
    x = self.first(x)
    return self.block(x) + self.relu(x)


def behind_autograds_back(self, x):
    x = self.first(x)
    return self.block(x) + scribble(x)


def in_a_result(self, x):
    total, normed = self.sum(x)
    total += normed
    return total


def without_source():
    namespace = {}
    exec("def " + "forward(self, x):\n x = self.first(x)\n x += self.block(x)\n return x", namespace)
    return namespace["forward"]


def assert_near(models, call):
    gradients = []
    for model in models:
        x = torch.randn(2, 3, WIDTH, generator=torch.Generator().manual_seed(0)).to(next(model.parameters()))
        call(model, x).float().square().sum().backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).float()
        )
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[1].norm()


@pytest.mark.parametrize(
    "forward",
    [
        *(in_a_grandparent, in_a_loop, in_the_next_round, in_a_method, in_a_sibling),
        *(behind_autograds_back, in_a_result, without_source()),
    ],
)
def test_an_ancestor_may_overwrite_a_norms_input(native_device, calls, forward):
    model = type("Custom", (Stack,), {"forward": forward})()
    assert_near(twins(model.bfloat16(), native_device), lambda model, x: model(x))
    assert calls["rms_norm"] > 0


SPELLINGS = [
    "r: torch.Tensor = x; h = self.f(x); r += h",
    "h = self.f(r := x); r += h",
    "_, r = self.first, x; h = self.f(x); r += h",
    "h = self.f(x); F.relu(x, True)",
    "h = self.f(x); F.dropout(x, 0.0, True, True).mul_(2)",
    "h = self.f(x); torch.nn.functional.hardtanh(x, -0.5, 0.5, True)",
    "h = self.f(torch.reshape(x, (-1, 16))).view_as(x); x += h",
    "h = self.f(self.dropout(x)); x += h",
    "h = self.f(self.same(x)); x += h",
    "h = self.f(first_of(x, 0)); x += h",
    "h = self.f(x); reduce(add_into, [x, h])",
    "h = self.f(x); reduce(lambda a, b: a.add_(b), [x, h])",
    "h = self.f(x); reduce(operator.iadd, [x, h])",
    "h = self.f(x); x.data = x.data.round()",
    "h = self.f(x); self.rounding(x)",
    "h = self.f(x); (lambda: x.add_(h))()",
    "h = self.f(x); [each.mul_(2) for each in (x,)]",
    "h = self.f(x); getattr(x, 'add_')(h)",
    "h = self.f(x[:1]); x += h",
]


class Rounding(nn.Module):
    def forward(self, x):
        x.data = x.data.round()


class Writer(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.first, self.f, self.rounding = nn.Linear(WIDTH, WIDTH), make(), Rounding()
        self.dropout, self.same = nn.Dropout(0.0), nn.Sequential(nn.Identity(), nn.Dropout(0.0))
        self.other = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.0))


def add_into(total, term):
    return total.add_(term)


def first_of(one, other):
    return one


def writers(tmp_path, bodies, make):
    header = "(Writer):\n def forward(self, x):\n  x = self.first(x)"
    sources = (f"class Case{index}{header}; {body}; return x + h\n" for index, body in enumerate(bodies))
    (path := tmp_path / "writers.py").write_text("".join(sources))
    classes = runpy.run_path(str(path), {"operator": operator, "reduce": reduce, **globals()})
    return nn.ModuleList(classes[f"Case{index}"](make) for index in range(len(bodies))).bfloat16()


@pytest.mark.parametrize("make", [Norm, Branch])
def test_each_spelling_of_a_write(native_device, tmp_path, calls, make):
    for pair in zip(*twins(writers(tmp_path, SPELLINGS, make), native_device), strict=True):
        assert_near(pair, lambda model, x: model(x))
    assert calls["rms_norm"] == len(SPELLINGS)


def test_a_write_to_a_new_tensor_costs_nothing(native_device, tmp_path, calls):
    bodies = ["h = self.f(x); y = self.other(x); y += h", "h = self.f(x); F.relu(x, False)"]
    for model in kernelize(writers(tmp_path, bodies, Norm).to(native_device)):
        assert copies(model(torch.ones(2, WIDTH, device=native_device).bfloat16())) == 0
    assert calls["rms_norm"] == 2


def test_a_norms_input_may_be_overwritten_in_a_compiled_graph(native_device):
    def add(model, x):
        x = x.sin()
        x += model(x)
        return x

    def compiled(model, x):
        return torch.compile(add, backend="aot_eager", fullgraph=True)(model, x.requires_grad_())

    def whole(model, x):
        return torch.compile(model, backend="aot_eager", fullgraph=True)(x)

    model = type("Custom", (Stack,), {"forward": in_a_grandparent})()
    model.tokens = nn.Embedding(2, WIDTH)
    assert_near(twins(model.bfloat16(), native_device), whole)
    assert_near(twins(Branch().bfloat16(), native_device), compiled)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("make", [Norm, Branch, Layer, lambda: nn.Sequential(nn.Identity(), Branch())])
def test_the_caller_may_overwrite_its_argument(native_device, calls, make, needs_gradient):
    def call(model, x):
        x = x.requires_grad_(needs_gradient) * 1
        x += model(x)
        return x

    assert_near(twins(make().bfloat16(), native_device), call)
    assert calls["rms_norm"] == 1


def test_the_caller_may_overwrite_the_embeddings_that_it_passed(native_device):
    model = kernelize(causal_lm("llama").to(native_device, torch.bfloat16))
    embeddings = model.get_input_embeddings()(torch.randint(3, 64, (2, 7), device=native_device))
    expected, found = (model(inputs_embeds=embeddings).logits.sum() for _ in range(2))
    expected = torch.autograd.grad(expected, model.model.layers[0].input_layernorm.weight)
    embeddings += 1
    torch.testing.assert_close(
        torch.autograd.grad(found, model.model.layers[0].input_layernorm.weight), expected
    )


class Decoder(Layer):
    """Its input goes round the first norm, and into an add that is fused with the second."""

    def __init__(self):
        super().__init__()
        self.first, self.mix = Norm(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.mix(self.first(x))
        return x + self.mlp(self.norm(x))


class Heads(Parts):
    def forward(self, x):
        table = x.detach()[..., :8].clone()
        q, k = turn(self.q_norm(x.view(2, 3, 2, 8)), self.k_norm((2 * x).view(2, 3, 2, 8)), table, table, 2)
        return (q * k).flatten(2)


def add_in_place(block, x):
    x = x.requires_grad_().sin()
    x += block(x)
    return x.square()


def add_in_a_hook(block, x):
    with block.register_forward_hook(lambda _, args, output: args[0].add_(output)):
        return block(x.requires_grad_().sin())


def add_in_a_checkpoint(block, x):
    return checkpoint(add_in_place, block, x.requires_grad_() * 1, use_reentrant=False)


def add_under(context):
    def call(block, x):
        with context():
            return add_in_place(block, x)

    return call


CALLERS = [add_in_place, add_in_a_hook, add_in_a_checkpoint, add_under(torch.autograd.graph.save_on_cpu)]


@pytest.mark.parametrize("call", [*CALLERS, add_under(lambda: FlopCounterMode(display=False))])
@pytest.mark.parametrize("make", [Norm, Layer, Decoder, Heads])
def test_any_caller_of_a_layer_inside_may_overwrite_its_input(native_device, make, call):
    models = twins(nn.ModuleList([make()]).bfloat16(), native_device)
    assert_near(models, lambda model, x: call(model[0], x))
    assert all(entry.calls for entry in report(models[0]).replaced if entry.kind == "rms_norm")


@pytest.mark.parametrize("make", [Layer, Decoder])
def test_a_hook_inside_a_layer_may_overwrite_its_input(native_device, make):
    def call(block, x):
        x = x.requires_grad_().sin()
        with getattr(block, "mix", block.mlp).register_forward_hook(lambda _, __, output: output + x.mul_(2)):
            return block(x)

    assert_near(twins(make().bfloat16(), native_device), call)


def test_a_nested_function_may_overwrite_the_residual(native_device):
    def forward(self, x):
        def double():
            x.mul_(2)

        residual = x = x.sin()
        normed = self.first(residual)
        double()
        return self.norm(residual + self.mix(normed))

    model = type("Custom", (Decoder,), {"forward": forward})()
    assert_near(twins(model.bfloat16(), native_device), lambda model, x: model(x.requires_grad_()))


@pytest.mark.parametrize("make", [Layer, Decoder])
def test_the_copy_beside_a_residual_takes_the_inputs_place(native_device, make):
    model = kernelize(make().to(native_device, torch.bfloat16))
    x = torch.randn(2, 3, WIDTH, device=native_device, requires_grad=True).bfloat16()
    memory, output = StorageWeakRef(x.untyped_storage()), model(x)
    del x
    assert memory.expired() and copies(output) == 0


def test_a_submodule_may_overwrite_its_parents_input_by_a_side_way(native_device):
    def call(model, x):
        x = x.requires_grad_().sin()
        model.mix.forward = lambda h: F.linear(h, model.mix.weight, model.mix.bias) + x.mul_(2)
        return model(x)

    assert_near(twins(Decoder().bfloat16(), native_device), call)


def test_a_hook_inside_a_layer_may_replace_the_data_of_its_input(native_device):
    def call(model, x):
        x = x.requires_grad_().sin()
        with model.mix.register_forward_hook(lambda *_: setattr(x, "data", 2 * x.data)):
            return model(x)

    assert_near(twins(Decoder().bfloat16(), native_device), call)


def test_an_input_that_nobody_overwrites_is_not_copied(native_device):
    model = kernelize(Norm().to(native_device, torch.bfloat16))
    x = torch.randn(2, 3, WIDTH, device=native_device, requires_grad=True).bfloat16()
    address, output = x.data_ptr(), model(x)
    del x  # Memory that is shared would be copied to give its address.
    saved = [tensor.data_ptr() for node in nodes(output) for tensor in getattr(node, "saved_tensors", ())]
    assert address in saved and copies(output) == 0


def test_a_norms_weight_may_still_not_be_overwritten(native_device):
    model = kernelize(Decoder().to(native_device))
    output = model(torch.randn(2, WIDTH, device=native_device, requires_grad=True) * 1)
    with torch.no_grad():
        model.first.scale += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_second_derivatives_pass_through_the_copy(native_device):
    def results(model):
        x = (
            torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))
            .to(native_device)
            .requires_grad_()
        )
        (first,) = torch.autograd.grad(model(x.sin()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, *model.parameters()])

    torch.testing.assert_close(*map(results, twins(Decoder(), native_device)), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("make", [Norm, Decoder])
def test_another_librarys_view_of_the_input_follows_the_write(native_device, make):
    model = kernelize(make().to(native_device, torch.bfloat16))
    x = torch.randn(2, 3, WIDTH, device=native_device, requires_grad=True).bfloat16()
    outside = torch.from_dlpack(x.detach())
    x += model(x)
    x.sum().backward()
    assert outside.data_ptr() == x.data_ptr()


@pytest.mark.parametrize("make", [Norm, Decoder])
def test_saved_tensor_hooks_may_be_disabled(native_device, make):
    call = add_under(lambda: torch.autograd.graph.disable_saved_tensors_hooks("not here"))
    assert_near(twins(make().bfloat16(), native_device), call)


def test_backward_frees_the_copy(native_device):
    model = kernelize(Norm().to(native_device, torch.bfloat16))
    x = torch.randn(2, 3, WIDTH, device=native_device, requires_grad=True).bfloat16()
    (loss := model(x).sum()).backward()
    address = torch._C._data_address(x)
    assert loss.grad_fn and x.data_ptr() == address  # Memory that is still shared would move.
