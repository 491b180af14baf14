"""Rotary functions whose tables come as a pair or as complex numbers, and those of small GPTs and Qwen-VL."""

import sys
import warnings

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from recognize import rotary_spellings
from recognize.rotary_spellings import by_complex_product, by_sections, clockwise, clockwise_in_fp32, filling
from torch import nn

import polykernel
from polykernel.recognize import Recognizer, Unrecognized


class Both(nn.Module):
    def __init__(self, turn):
        super().__init__()
        self.turn = turn

    def forward(self, q, k, table):
        return self.turn(q, k, table)


class Each(Both):
    def forward(self, q, k, table):
        return self.turn(q, table), self.turn(k, table)


class Starred(Both):
    def forward(self, q, k, table):
        return self.turn(q, *table), self.turn(k, *table)


def counts(module):
    (entry,) = (each for each in polykernel.report(module).replaced if each.kind == "rope")
    return entry.calls, sum(entry.fallbacks.values())


def results(module, q, k, table):
    outputs = module(q, k, table)
    loss = outputs[0].float().sin().sum() + outputs[1].float().cos().sum()
    inputs = [x for x in (q, k, *(table if type(table) is tuple else [table])) if x.requires_grad]
    return outputs, torch.autograd.grad(loss, inputs)


def tensors(shapes, device, dtype=torch.float32):
    return tuple(torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes)


CASES = {
    "complex": (Both, by_complex_product, [(3, 4)], 1),
    "filling": (Each, filling, [(2, 3, 8)] * 2, 2),
    "nanochat": (Starred, clockwise, [(1, 3, 1, 4)] * 2, 2),
    "modded-nanogpt": (Starred, clockwise_in_fp32, [(3, 4)] * 2, 2),
}


def case(name, device, dtype):
    caller, turn, shapes, calls = CASES[name]
    table = tensors(shapes, device, torch.complex64 if name == "complex" else torch.float32)
    heads = tensors([(2, 3, 3, 8), (2, 3, 1, 8)], device, dtype)
    return (
        polykernel.kernelize(caller(turn)),
        caller(turn),
        (*heads, table[0] if len(table) == 1 else table),
        calls,
    )


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, native_device):
    module, untouched, inputs, calls = case(name, native_device, torch.float32)
    torch.testing.assert_close(results(module, *inputs), results(untouched, *inputs), rtol=1e-4, atol=1e-4)
    narrow = *(x.bfloat16() for x in inputs[:2]), inputs[2]
    torch.testing.assert_close(module(*narrow), untouched(*narrow))
    assert counts(module) == (2 * calls, 0)


@pytest.mark.parametrize("name", ["complex", "filling"])
def test_compiled_without_a_break(name, native_device):
    module, untouched, inputs, _ = case(name, native_device, torch.float32)
    graphs = []
    compiled = torch.compile(module, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(results(compiled, *inputs), results(untouched, *inputs), rtol=1e-4, atol=1e-4)
    assert "rope_one" in graphs[0].code


@pytest.fixture(scope="module")
def complex_module():
    return polykernel.kernelize(Both(by_complex_product))


@settings(max_examples=15)
@given(
    st.tuples(*[st.integers(1, 4)] * 4), st.integers(1, 40), st.sampled_from([torch.float32, torch.bfloat16])
)
def test_any_sizes(complex_module, sizes, pairs, dtype):
    torch.manual_seed(0)
    (batch, tokens, *heads), before = sizes, counts(complex_module)[0]
    q, k = (torch.randn(batch, tokens, count, 2 * pairs).to(dtype) for count in heads)
    table = torch.randn(tokens, pairs, dtype=torch.complex64)
    torch.testing.assert_close(complex_module(q, k, table), by_complex_product(q, k, table))
    assert counts(complex_module) == (before + 1, 0)


def test_unusual_tables():
    module, untouched, (q, k, table), _ = case("complex", "cpu", torch.float32)
    for other in (table.conj(), table.to(torch.complex128)):
        torch.testing.assert_close(module(q, k, other), untouched(q, k, other))
    with pytest.raises(AssertionError):
        module(q, k, table[:1])
    assert counts(module) == (1, 2)
    module, untouched, (q, k, tables), _ = case("filling", "cpu", torch.float32)
    for other in (torch.stack(tables), [*tables]):
        torch.testing.assert_close(module(q, k, other), untouched(q, k, other), rtol=0, atol=0)
    assert counts(module) == (0, 4)
    module, _, (q, k, tables), _ = case("nanochat", "cpu", torch.float32)
    with pytest.raises(TypeError, match="sin"):
        module(q, k, tables[:1])


def test_tables_on_another_device_are_moved_by_the_function():
    module, _, (q, k, tables), _ = case("filling", "cpu", torch.float32)
    assert module(q.to("meta"), k.to("meta"), tables)[0].is_meta
    assert counts(module) == (0, 2)


class Multimodal(nn.Module):
    def __init__(self):
        super().__init__()
        self.sections = [1, 1, 2]

    def forward(self, q, k, table):
        cos, sin = table
        return by_sections(q, k, cos, sin, self.sections)


def test_a_rotation_inside_a_function_that_does_more(native_device, monkeypatch):
    module = polykernel.kernelize(Multimodal())
    inputs = *tensors([(2, 3, 5, 8), (2, 1, 5, 8)], native_device), tensors([(3, 2, 5, 8)] * 2, native_device)
    torch.testing.assert_close(results(module, *inputs), results(Multimodal(), *inputs), rtol=1e-4, atol=1e-4)
    assert counts(module) == (2, 0)
    monkeypatch.setattr(rotary_spellings, "quarter_turn", torch.neg)
    torch.testing.assert_close(module(*inputs), Multimodal()(*inputs), rtol=0, atol=0)
    assert counts(module) == (2, 2)


def half_filled(x, tables):
    result = torch.empty_like(x)
    result[..., 0::2] = filling(x, tables)[..., 0::2]
    return result


def overwriting(x, tables):
    x[...] = filling(x, tables)
    return x


def when_square(q, k, table):
    return (q, k) if q.shape[1] == q.shape[2] else by_complex_product(q, k, table)


LOOK_ALIKES = {
    "half filled": (half_filled, 2, "layouts"),
    "overwrites its input": (overwriting, 2, "in place"),
    "one device differs": (
        lambda x, tables: -x if x.device.type == "mps" else filling(x, tables),
        2,
        "device",
    ),
    "compares devices": (lambda x, t: filling(x, t) if x.device == t[0].device else x, 2, "device"),
    "a fixed device": (lambda x, tables: filling(x, tables).to("cpu"), 2, "device"),
    "one shape differs": (when_square, 3, "shape"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    function, operands, cause = LOOK_ALIKES[name]
    found = Recognizer().rope(function, (), {}, (None,) * operands)
    assert isinstance(found, Unrecognized)
    assert cause in found.reason


SMALL = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SMALL |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SECTIONS = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
MODELS = {
    "Llama4Text": {"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2},
    "DeepseekV2": {"first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8},
    "NanoChat": {},
    "Qwen2VLText": SECTIONS,
    "Qwen2_5_VLText": SECTIONS,
    "Qwen3VLText": SECTIONS,
}
TOWERS = {
    "Qwen2VL": "Qwen2VisionTransformerPretrainedModel",
    "Qwen2_5_VL": "Qwen2_5_VisionTransformerPretrainedModel",
    "Qwen3VL": "Qwen3VLVisionModel",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_language_models(name, native_device):
    config = getattr(transformers, f"{name}Config")(**SMALL, **MODELS[name])
    model = getattr(transformers, f"{name}Model")(config).to(native_device)
    ids = torch.randint(32, (2, 5), device=native_device)
    # Time, height and width.
    options = {"position_ids": torch.randint(9, (3, 2, 5), device=native_device)} if "VL" in name else {}

    def run():
        output = model(ids, **options).last_hidden_state
        return output, torch.autograd.grad(output.sin().sum(), model.get_input_embeddings().weight)

    expected = run()
    polykernel.kernelize(model)
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-3)
    assert counts(model) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", TOWERS)
def test_the_vision_towers_of_qwen(name, native_device):
    config = getattr(transformers, f"{name}Config")().vision_config
    config.update({"depth": 1, "hidden_size": 32, "embed_dim": 32, "num_heads": 2, "patch_size": 2})
    config.update({"intermediate_size": 32, "out_hidden_size": 32, "deepstack_visual_indexes": []})
    home = sys.modules[getattr(transformers, f"{name}Model").__module__]
    model = getattr(home, TOWERS[name])(config).to(native_device)
    for parameter in model.parameters():  # As `from_pretrained` leaves it, with its frequencies in fp32.
        parameter.data = parameter.data.bfloat16()
    patches = torch.randn(16, 24, device=native_device, dtype=torch.bfloat16)
    grid = torch.tensor([[1, 4, 4]], device=native_device)
    expected = model(patches, grid).last_hidden_state
    actual = polykernel.kernelize(model)(patches, grid).last_hidden_state
    assert (actual - expected).norm() < 0.01 * expected.norm()
    assert counts(model) == (1, 0)


def test_a_complex_sample_is_never_cast_to_real():
    warned = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            Recognizer().rope(
                lambda x, mask: (x[..., ::2] * mask.unsqueeze(1)).to(x.dtype), (), {}, (None,) * 2
            )
    finally:
        torch.set_warn_always(warned)
    assert not caught
