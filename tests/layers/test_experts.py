"""Routed experts behind transformers' interface: what is replaced, with which gate, and what is not."""

import copy
import pickle

import pytest
import torch
from layers.models import assert_agree, mixture, twins
from layers.test_compile import Recorder
from setups import training
from torch import nn
from torch.nn import functional

import polykernel

transformers = pytest.importorskip("transformers")

from transformers.integrations import moe as interface  # noqa: E402
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts  # noqa: E402
from transformers.models.mixtral.modeling_mixtral import MixtralExperts  # noqa: E402

HIDDEN, EXPERTS = 16, 5


def layer(cls=MixtralExperts, implementation="grouped_mm", **options):
    kind = transformers.GptOssConfig if issubclass(cls, GptOssExperts) else transformers.MixtralConfig
    config = kind(hidden_size=HIDDEN, intermediate_size=24, num_local_experts=EXPERTS, **options)
    config._experts_implementation = implementation
    module = cls(config)
    for parameter in module.parameters(recurse=False):
        nn.init.normal_(parameter, std=0.6)  # Large enough for clamps to matter.
    return module


def pair(device, *args, **options):
    """In a parent, so that `kernelize` has something to replace even if it is not the experts."""
    models = twins(nn.ModuleList([layer(*args, **options), nn.RMSNorm(4)]), device)
    return [model[0] for model in models]


def run(module, dtype=None, call=None):
    torch.manual_seed(1)
    module.zero_grad()
    like = next(module.parameters())
    x = torch.randn(9, HIDDEN).mul(2).to(like.device, dtype or like.dtype).requires_grad_()
    gates, experts = torch.rand(9, EXPERTS).to(like.device).topk(3)
    output = (call or module)(x, experts, gates.requires_grad_())
    output.backward(torch.randn(output.shape).to(output))
    return {"output": output, "x": x.grad, "gates": gates.grad} | training.gradients(module)


def assert_same(module, untouched, tolerance=1e-4, **options):
    training.assert_near(run(module, **options), run(untouched, **options), tolerance)


def entry(module):
    report = polykernel.report(module)
    [found] = [entry for entry in report.replaced + report.skipped if entry.kind == "experts"]
    return found


def gated_calls(calls):
    return {name for name, count in calls.items() if count and ("_and_" in name or "swiglu" in name)}


@pytest.mark.parametrize(
    ("family", "gate"),
    [
        ("mixtral", "silu_and_mul"),
        ("qwen3_moe", "silu_and_mul"),
        ("deepseek_v3", "silu_and_mul"),
        ("gpt_oss", "clamped_swiglu"),
    ],
)
def test_models_agree_and_keep_their_router_loss(family, gate, native_device, calls):
    model, untouched = twins(mixture(family, output_router_logits=True), native_device)
    assert_agree(model, untouched)
    assert calls["moe"] == 2
    assert calls[gate] >= 2
    inputs = training.batch(native_device)
    found, expected = model(**inputs), untouched(**inputs)
    if family != "deepseek_v3":  # It has no such loss.
        assert expected.aux_loss > 0
        torch.testing.assert_close(found.aux_loss, expected.aux_loss)
        torch.testing.assert_close(found.router_logits, expected.router_logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cls", [MixtralExperts, GptOssExperts])
def test_every_backend(cls, device, calls):
    module, untouched = pair(device, cls)
    assert_same(module, untouched)
    assert (calls["moe"], entry(module).reason) == (1, "")


@pytest.mark.parametrize("implementation", ["eager", None, "batched_mm"])
@pytest.mark.parametrize("cls", [MixtralExperts, GptOssExperts])
def test_transformers_own_implementations_are_replaced(cls, implementation, native_device, calls):
    assert_same(*pair(native_device, cls, implementation))
    assert calls["moe"] == 1


@pytest.mark.parametrize("cls", [MixtralExperts, GptOssExperts])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_the_dtypes(cls, autocast, native_device, calls):
    module, untouched = pair(native_device, cls, "eager")
    exact = run(untouched)
    if not autocast:
        module, untouched = module.bfloat16(), untouched.bfloat16()
    with torch.autocast(native_device.type, torch.bfloat16, enabled=autocast):
        found, eager = run(module), run(untouched)
    assert calls["moe"] == 1
    for name, value in exact.items():
        assert found[name].dtype == eager[name].dtype
        allowed = 2 * (eager[name] - value).norm() + torch.finfo(torch.bfloat16).eps * value.norm()
        assert (found[name] - value).norm() <= allowed, name


class Swapped(MixtralExperts):
    def _apply_gate(self, packed):
        up, gate = packed.chunk(2, -1)
        return up * functional.silu(gate)


class Sliced(MixtralExperts):
    def _apply_gate(self, packed):
        half = packed.shape[-1] // 2
        return self.act_fn(packed[..., :half]) * packed[..., half:]


class Interleaved(MixtralExperts):
    def _apply_gate(self, packed):
        return self.act_fn(packed[..., ::2]) * packed[..., 1::2]


class FarClamp(MixtralExperts):
    def _apply_gate(self, packed):
        gate, up = packed.chunk(2, -1)
        return self.act_fn(gate) * up.clamp(max=1e6)


class InTraining(MixtralExperts):
    def _apply_gate(self, packed):
        gate, up = packed.chunk(2, -1)
        return self.act_fn(gate) * (up * 2 if self.training else up)


class Widened(MixtralExperts):
    def _apply_gate(self, packed):
        gate, up = packed.chunk(2, -1)
        return (self.act_fn(gate.float()) * up.float()).to(packed.dtype)


class ClampedBelow(GptOssExperts):
    def _apply_gate(self, packed):
        gate, up = packed[..., ::2].clamp(-self.limit, self.limit), packed[..., 1::2]
        return gate * torch.sigmoid(gate * self.alpha) * (up.clamp(-self.limit, self.limit) + 1)


@pytest.mark.parametrize(
    ("cls", "options", "gate"),
    [
        (MixtralExperts, {"hidden_act": "gelu"}, "gelu_and_mul"),
        (MixtralExperts, {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh_and_mul"),
        (GptOssExperts, {"swiglu_limit": 2.5}, "clamped_swiglu"),
        (Swapped, {}, "mul_and_silu"),
        (Sliced, {}, "silu_and_mul"),
        (MixtralExperts, {"hidden_act": "relu2"}, None),
        (MixtralExperts, {"hidden_act": "prelu"}, None),  # Its parameter needs a gradient too.
        *((cls, {}, None) for cls in (Interleaved, FarClamp, InTraining, Widened, ClampedBelow)),
    ],
)
def test_a_gate_gets_a_kernel_only_if_it_is_that_formula(cls, options, gate, native_device, calls):
    module, untouched = pair(native_device, cls, **options)
    assert_same(module, untouched)
    assert (calls["moe"], gated_calls(calls)) == (1, {gate} - {None})
    assert ("own gated activation" in entry(module).reason) == (gate is None)


def halved_gate(packed):
    return packed.chunk(2, -1)[0] / 2


CHANGES = {
    "limit": (GptOssExperts, lambda module: setattr(module, "limit", 1.0)),
    "alpha": (GptOssExperts, lambda module: setattr(module, "alpha", 0.5)),
    "bias flag": (GptOssExperts, lambda module: setattr(module, "has_bias", False)),
    "activation": (MixtralExperts, lambda module: setattr(module, "act_fn", nn.Tanh())),
    "known activation": (MixtralExperts, lambda m: setattr(m, "act_fn", polykernel.kernelize(nn.GELU()))),
    "activation's hook": (MixtralExperts, lambda m: m.act_fn.register_forward_hook(lambda _, x, y: y + 1)),
    "gate": (MixtralExperts, lambda module: setattr(module, "_apply_gate", halved_gate)),
    "hook": (MixtralExperts, lambda module: module.register_forward_hook(lambda _, x, y: y * 3)),
    "parametrization": (MixtralExperts, lambda m: nn.utils.parametrizations.weight_norm(m, "down_proj")),
}


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_are_followed(change, implementation, native_device):
    cls, apply = CHANGES[change]
    modules = pair(native_device, cls, implementation)
    for module in modules:
        apply(module)
    assert_same(*modules)


def test_a_gate_may_return_a_wider_dtype(native_device, calls):
    modules = [module.bfloat16() for module in pair(native_device)]
    for module in modules:
        module._apply_gate = lambda packed: halved_gate(packed).float()
    assert_same(*modules, 0.03)
    assert calls["moe"] == 1


def test_a_gate_that_is_patched_on_the_class_is_followed(native_device, monkeypatch):
    modules = pair(native_device)
    monkeypatch.setattr(MixtralExperts, "_apply_gate", Interleaved._apply_gate)
    assert_same(*modules)


def doubled(module, *args):
    return 2 * interface.batched_mm_experts_forward(module, *args)


@pytest.mark.parametrize("name", ["chosen", "grouped_mm"])
def test_somebody_elses_implementation_stays(name, native_device, calls, monkeypatch):
    monkeypatch.setitem(interface.ALL_EXPERTS_FUNCTIONS._local_mapping, name, doubled)
    skipped, untouched = pair(native_device, implementation=name)
    switched, _ = pair(native_device, implementation="batched_mm")
    switched.load_state_dict(untouched.state_dict())
    switched.config._experts_implementation = name
    for module in (skipped, switched):
        assert (entry(module).backend, entry(module).reason) == (
            "",
            f"its experts_implementation is {name!r}",
        )
        assert_same(module, untouched)
    assert not calls["moe"]


class OwnForward(MixtralExperts):
    def forward(self, x, experts, gates):
        return super().forward(x, experts, gates) + x


class Normed(MixtralExperts):
    def __init__(self, config):
        super().__init__(config)
        self.has_post_expert_norm = True

    def _apply_post_expert_norm(self, rows, experts):
        return functional.rms_norm(rows, [HIDDEN])


def decorated(forward, **options):
    members = {"__init__": unwrapped_init, "forward": forward}
    return interface.use_experts_implementation(type("Mine", (nn.Module,), members), **options)


def unwrapped_init(self, config):
    nn.Module.__init__(self)
    vars(self).update(vars(MixtralExperts(config)))


EAGER = MixtralExperts.forward.__wrapped__


def unweighted(self, x, experts, gates):
    return EAGER(self, x, experts, gates.square())


def in_fp32(self, x, experts, gates):
    inner = self._apply_gate(torch.einsum("th,tkoh->tko", x.float(), self.gate_up_proj[experts].float()))
    return torch.einsum("tki,tkhi,tk->th", inner, self.down_proj[experts].float(), gates.float()).to(x.dtype)


@pytest.mark.parametrize(
    ("cls", "implementation", "reason"),
    [
        (OwnForward, "grouped_mm", "forward of its own"),
        (Normed, "grouped_mm", "normalises each expert's output"),
        (Interleaved, "eager", "eager forward"),  # Which has the default gate written out.
        (decorated(unweighted), "eager", "eager forward"),
        (decorated(in_fp32), "eager", "eager forward"),
        (decorated(EAGER, experts_interface=interface.ExpertsInterface()), "grouped_mm", "quantised"),
    ],
)
def test_other_formulas_are_skipped(cls, implementation, reason, native_device, calls):
    module, untouched = pair(native_device, cls, implementation)
    assert_same(module, untouched)
    assert (calls["moe"], entry(module).backend) == (0, "")
    assert reason in entry(module).reason


def test_a_step_that_a_later_transformers_may_add_is_noticed(native_device, monkeypatch):
    monkeypatch.setattr(interface, "batched_mm_experts_forward", unweighted)
    assert entry(pair(native_device)[0]).reason == "its values or gradients differ from moe's"


class Wrapped(nn.Parameter):
    pass


def test_weights_that_the_kernel_does_not_take(native_device, calls):
    module, untouched = pair(native_device, implementation="eager")
    with polykernel.use_backend("reference"):
        assert_same(module.double(), untouched.double(), 1e-12)
        assert entry(module).reason == "its gate_up_proj is torch.float64"
    module.float().down_proj = Wrapped(module.down_proj.data.float())
    assert_same(module, untouched.float())
    assert (calls["moe"], entry(module).reason) == (0, "its down_proj is a Wrapped")


def test_a_call_that_is_not_covered_is_reported(native_device, calls):
    module, untouched = pair(native_device)
    assert_same(module, untouched, 0, dtype=torch.bfloat16)
    assert not calls["moe"]
    assert "latest call" in entry(module).reason

    def by_name(x, experts, gates):
        return module(x, top_k_weights=gates, top_k_index=experts)

    training.assert_near(run(module, call=by_name), run(untouched))
    assert (calls["moe"], entry(module).reason) == (1, "")


def test_experts_of_other_ranks_contribute_nothing(native_device, calls):
    module, untouched = pair(native_device, hidden_act="prelu")
    found = run(module, call=lambda x, ids, gates: module(x, ids.masked_fill(ids == 1, EXPERTS), gates))
    expected = run(untouched, call=lambda x, ids, gates: untouched(x, ids, gates * (ids != 1)))
    training.assert_near(found, expected)
    assert calls["moe"] == 1


def test_only_the_instance_changes_and_it_can_be_copied_and_saved(native_device, calls, tmp_path):
    model = mixture("gpt_oss", layers=1)
    twin, table = type(model)(model.config).to(native_device), dict(interface.ALL_EXPERTS_FUNCTIONS)
    before = copy.deepcopy(vars(model.config))
    model, _ = twins(model, native_device)
    twin.load_state_dict(model.state_dict())
    assert twin.config is model.config
    assert (vars(model.config), dict(interface.ALL_EXPERTS_FUNCTIONS)) == (before, table)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, use_kernels=False).to(native_device)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each, kernels in ((loaded, 0), (polykernel.restore(model), 0), *((each, 1) for each in copies)):
        calls.clear()
        assert_agree(each, twin)
        assert (calls["moe"], bool(calls["clamped_swiglu"])) == (kernels, kernels)


@pytest.mark.parametrize(("family", "gate"), [("qwen3_moe", "silu_and_mul"), ("gpt_oss", "clamped_swiglu")])
def test_compiled_layers_share_one_graph(family, gate, native_device):
    model, untouched = twins(mixture(family), native_device)
    model.set_experts_implementation("eager")  # Which could not be compiled whole.
    backend = Recorder()
    for block in model.model.layers:
        block.mlp.compile(backend=backend, fullgraph=True)
    assert_agree(model, untouched)
    assert len(backend.graphs) == 1
    assert {gate, "expert_product"} <= backend.operators()
    if family == "gpt_oss":
        for each in (model, untouched):
            each.model.layers[1].mlp.experts.limit = 0.25
        assert_agree(model, untouched)


def test_compiled_with_no_kernel_it_runs_its_own_code():
    module, untouched = pair("cpu", implementation="batched_mm")
    backend = Recorder()
    with polykernel.use_backend("reference"):
        module.compile(backend=backend, fullgraph=True)
        found = run(module)
    training.assert_near(found, run(untouched), 1e-4)
    [graph] = backend.graphs
    assert "searchsorted" not in graph.code


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, native_device, calls):
    models = twins(mixture("qwen3_moe", layers=1).train(), native_device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_agree(*models)
    assert calls["moe"] == 2


@pytest.mark.parametrize(("family", "adapter_first"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_lora_on_the_experts(family, adapter_first, native_device, calls):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, untouched = map(adapted, twins(mixture(family, layers=1), native_device))
    if adapter_first:
        polykernel.kernelize(polykernel.restore(model))
    found, expected = (training.step(each, training.batch(native_device)) for each in (model, untouched))
    training.assert_near(found, expected, 1e-3)
    assert (calls["moe"], len(found)) == (1, 5)


def test_generation(native_device, calls):
    models = twins(mixture("qwen3_moe", layers=1).eval(), native_device)
    prompt = training.batch(native_device)["input_ids"]
    found, expected = (model.generate(prompt, min_new_tokens=4, max_new_tokens=4) for model in models)
    assert torch.equal(found, expected)
    assert calls["moe"] == 4


def test_under_vmap_the_layers_own_code_runs(native_device, calls):
    x, gates = (
        torch.randn(2, 9, HIDDEN, device=native_device),
        torch.rand(2, 9, EXPERTS, device=native_device),
    )
    gates, experts = gates.topk(3)
    modules = pair(native_device, implementation="batched_mm")
    assert torch.equal(*(torch.vmap(module)(x, experts, gates) for module in modules))
    assert calls["moe"] == 0
