"""Which operators a traced step becomes, and that it still gives the untouched model's numbers."""

import copy
import weakref

import pytest
import torch
from layers.adapters import adapted
from layers.batches import counts, entry
from layers.generating import assert_agree, generated, programs, twins
from layers.models import causal_lm, mixture
from layers.test_mxfp4 import checkpoint, dequantised, load

import polykernel
from polykernel.layers.decode import tracing
from polykernel.layers.decode.fusion.uses import name_of
from polykernel.layers.stack.purity import Trace
from polykernel.runtime import backends
from support.graphs import decoding_on, only_in_graphs

__all__ = ["checkpoint"]
transformers = pytest.importorskip("transformers")
ATTENTION = ["matvec", "decode_attention", "matvec"]
LAYER = [*ATTENTION, "matvec", "matvec"]


def assert_ends_with(model, layer):
    assert not entry(model, "decoding").fallbacks
    assert [name_of(node) for node in programs(model)[-1].nodes[-len(layer) - 1 :]] == [*layer, "matvec"]


def assert_scores_near(model, exact, tolerance, **options):
    """Where rounding could change a token, the untouched model reads the same ones."""
    output = generated(model, **options)
    with torch.no_grad():
        expected = exact(output.sequences[:1, :-1]).logits[0, -len(output.scores) :].float()
    errors = (torch.stack(output.scores)[:, 0] - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < tolerance


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("qwen2", {}), ("qwen3", {}), ("phi3", {}), ("mistral", {"sliding_window": 5})],
)
def test_a_layer_is_five_operators(place, model_type, options):
    models = twins(place, model_type, **options)
    for rows, length in ((2, 7), (2, 30), (1, 4)):
        assert_agree(models, rows=rows, length=length)
    assert counts(models[0], "decoding") == (3, 0) and len(programs(models[0])) == 2  # For any length.
    assert_ends_with(models[0], 2 * LAYER)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen2", {"lora_alpha": 4}),
        ("phi3", {}),
        ("llama", {"target_modules": ["v_proj", "up_proj", "k_proj"], "rank_pattern": {"k_proj": 9}}),
    ],
)
def test_adapters_add_no_operator(place, model_type, options):
    torch.manual_seed(0)
    eager = adapted(causal_lm(model_type, initializer_range=0.2).to(place), **options).eval()
    assert_agree((model := polykernel.kernelize(copy.deepcopy(eager)), eager))
    assert_ends_with(model, 2 * LAYER)


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_on_bf16_weights(place, autocast):
    torch.manual_seed(0)
    eager = adapted(causal_lm("llama", initializer_range=0.1).to(place, torch.bfloat16)).eval()
    model = polykernel.kernelize(copy.deepcopy(eager))
    with torch.autocast(place.type, torch.bfloat16, enabled=autocast):
        assert_scores_near(model, eager, 0.06)
    assert_ends_with(model, 2 * LAYER)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}, {"r": 130}])
def test_other_adapters_stay_right(place, options):
    torch.manual_seed(0)
    eager = adapted(causal_lm("llama", 1, attention_bias=True, mlp_bias=True).to(place), **options).eval()
    assert_agree((polykernel.kernelize(copy.deepcopy(eager)), eager))


@pytest.mark.parametrize(
    ("model_type", "kind", "nested", "rows"),
    [("qwen2", "nf4", True, 1), pytest.param("phi3", "fp4", False, 2, marks=pytest.mark.slow)],
)
def test_4_bit_weights_add_no_operator(device, monkeypatch, tmp_path, model_type, kind, nested, rows):
    pytest.importorskip("bitsandbytes", "0.50")
    monkeypatch.setattr(Trace, "_note", lambda *_: None)  # Triton's interpreter runs NumPy.
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "initializer_range": 0.1}
    causal_lm(model_type, 1, **sizes).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )

    def qlora():
        options = {"quantization_config": config, "dtype": torch.float32, "device_map": {"": device}}
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False, **options)
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False  # It would repack the weight.
        return adapted(model).eval()

    monkeypatch.setattr("polykernel.layers.decode.decoder.WORTH_A_TRACE", 1)
    with decoding_on(device):
        assert_scores_near(model := polykernel.kernelize(qlora()), qlora(), 2e-3, rows=rows, max_new_tokens=5)
    if backends.kernel_backend(device) == "triton":
        assert_ends_with(model, LAYER)


EXPERTS = ["rms_norm", "matvec", "route", "expert_matvec", "expert_matvec"]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("mixtral", {}), ("qwen3_moe", {"norm_topk_prob": True}), ("qwen3_moe", {"norm_topk_prob": False})],
)
@only_in_graphs
def test_a_few_tokens_experts_need_no_sort(place, model_type, options):
    torch.manual_seed(0)
    eager = mixture(model_type, initializer_range=0.2, **options).to(place).eval()
    model = polykernel.kernelize(copy.deepcopy(eager))
    assert_agree((model, eager), rows=3)
    assert {"route", "expert_product"} <= {*map(name_of, programs(model)[-1].nodes)}
    assert_agree((model, eager), rows=1)
    assert_ends_with(model, [*ATTENTION, *EXPERTS])


@only_in_graphs
def test_mxfp4_experts_and_sinks(place, checkpoint):
    model, eager = polykernel.kernelize(load(checkpoint, place)), dequantised(checkpoint, place)
    for ours, theirs in zip(model.model.layers, eager.model.layers, strict=True):
        theirs.self_attn.sinks.data = ours.self_attn.sinks.data.normal_(0, 3)
    assert_agree((model, eager), rows=1)
    assert_ends_with(model, [*ATTENTION, *EXPERTS[:-1], "clamped_swiglu", "expert_matvec"])


def test_attention_that_does_more_with_its_sinks_runs_itself(place, monkeypatch):
    module = transformers.models.gpt_oss.modeling_gpt_oss
    monkeypatch.setattr(module, "repeat_kv", eval("lambda x, n: x.repeat(1, n, 1, 1)", vars(module)))
    assert_agree(models := twins(place, "gpt_oss", num_local_experts=4))
    assert "decode_attention" not in map(name_of, programs(models[0])[-1].nodes)


def test_a_trace_holds_no_temporaries():
    x, weight, alive = torch.ones(4), torch.ones(4), []

    def step():
        storage = weakref.ref((weight * 2).untyped_storage())
        alive.append(storage() is not None)
        return [x * (weight * 3)]

    program = tracing.trace(step, {"x": x})
    assert alive == [False] and program.run({"x": x})[0].equal(3 * x)


def test_doras_identity_matrices_are_not_kept(place):
    torch.manual_seed(0)
    base = causal_lm("llama", layers=1, intermediate_size=300, initializer_range=0.2).to(place)
    eager = adapted(base, use_dora=True, target_modules=["down_proj"]).eval()
    assert_agree((model := polykernel.kernelize(copy.deepcopy(eager)), eager))
    constants = (x.memory.constant for node in programs(model)[-1].nodes for x in node.operands)
    assert sum(each.nbytes() for each in constants if each is not None) < 300 * 300
