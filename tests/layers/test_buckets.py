"""CUDA graphs for batches whose lengths vary, by rounding their tokens up with filler."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers.adapters import adapted, checkpointed
from layers.batches import assert_close, counts, entry, padded, stepped
from layers.models import causal_lm

import polykernel
from polykernel.layers import buckets
from polykernel.layers.attention.layout import Layout
from polykernel.layers.attention.packing import Packing
from polykernel.layers.stack import capture, cuda
from polykernel.ops.attention.documents import Visibility


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "LEAST_STEP", 16)


def twins(device, model_type="llama", *, lora=False, checkpoints=False, **options):
    eager = causal_lm(model_type, layers=3, **options).to(device).train()
    eager = adapted(eager) if lora else eager
    models = polykernel.kernelize(copy.deepcopy(eager)), eager
    return [*map(checkpointed, models)] if checkpoints else models


def loss_of(model, *lengths, **options):
    rows = ["1" * length + "0" * (max(lengths) - length) for length in lengths]
    weight = next(model.parameters())
    # Flash has no fp32. Autocast leaves fp64 alone.
    with torch.autocast(weight.device.type, torch.bfloat16, enabled=not weight.is_cpu):
        return model(**padded(rows, weight.device), use_cache=False, **options).loss


def assert_agree(models, compute):
    found = []
    for model in (*models, copy.deepcopy(models[1]).double()):
        model.zero_grad()
        (loss := compute(model)).backward()
        found.append([loss.detach(), *(each.grad for each in model.parameters() if each.requires_grad)])
    for ours, eager, exact in zip(*found, strict=True):
        assert (ours - exact).norm() <= 3 * (eager - exact).norm() + (
            1e-5 if ours.is_cpu else 0.01
        ) * exact.norm()


def train(models, *batches):
    for lengths in batches:
        assert_agree(models, lambda model, lengths=lengths: loss_of(model, *lengths))


def captured(model):
    kept = next(each for each in model.modules() if hasattr(each, "layers"))._polykernel.resources[
        "cuda_graph"
    ]
    return sorted(size for (_, size), bucket in kept.buckets.by_size.items() if bucket.graphs)


WARM_UP = (9, 5, 7), (4, 12, 6), (11, 3, 10)  # All round up to 32 tokens.


@given(st.integers(1, 10**6))
def test_a_bucket_holds_its_tokens_and_little_more(count):
    size = buckets.rounded(count)
    assert count <= size < max(count + buckets.LEAST_STEP, 1.25 * count) and buckets.rounded(size) == size


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"lora": True, "checkpoints": True}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 8, "checkpoints": True}),
    ],
)
def test_padded_batches_share_graphs(graph_device, model_type, options):
    models = twins(graph_device, model_type, **options)
    # No filler; an empty row; rows within the window; no pads; few enough tokens for a smaller bucket.
    train(models, *WARM_UP, (20, 2, 10), (13, 0, 9), (7, 6, 5), (8, 8, 8), (3, 2, 4))
    assert counts(models[0], "cuda_graph") == (5, 0), entry(models[0], "cuda_graph")
    assert captured(models[0]) == [32]


def test_single_rows_of_changing_lengths(graph_device):
    models = twins(graph_device, lora=True)
    train(models, *((length,) for length in (20, 23, 19, 30, 27, 32, 17)))
    assert counts(models[0], "cuda_graph") == (3, 0) and counts(models[0], "padding") == (0, 0)
    inputs = padded(["1" * 21], graph_device)  # Its logits and its cache are whole.
    ours, theirs = (model(**inputs) for model in models)
    assert_close(*((each.logits, each.past_key_values.layers[1].keys) for each in (ours, theirs)))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_several_buckets_share_their_memory_in_any_order(graph_device, monkeypatch, checkpoints):
    monkeypatch.setattr(cuda, "has_room_to_grow", lambda *_: True)
    monkeypatch.setattr(buckets, "_CAPTURE", 0.5)
    models = twins(graph_device, checkpoints=checkpoints)
    train(models, *WARM_UP, *[(20, 9, 7)] * 3, *[(2, 5, 4)] * 4)
    assert captured(models[0]) == [16, 32, 48], entry(models[0], "cuda_graph")
    before = counts(models[0], "cuda_graph")[0]
    batches = (21, 8, 9), (6, 9, 8), (4, 5, 2), (9, 12, 7)
    assert_agree(models, lambda model: sum(i * loss_of(model, *each) for i, each in enumerate(batches, 1)))
    assert counts(models[0], "cuda_graph")[0] == before + 4


def test_a_further_bucket_rehearses_one_layer(graph_device, monkeypatch):
    monkeypatch.setattr(cuda, "has_room_to_grow", lambda *_: True)
    train(models := twins(graph_device), *WARM_UP, WARM_UP[0])
    rehearsed, rehearse = [], capture._rehearse
    monkeypatch.setattr(
        capture, "_rehearse", lambda slot, *rest: rehearsed.append(1) or rehearse(slot, *rest)
    )
    train(models, *[(20, 9, 7)] * 4)
    assert captured(models[0]) == [32, 48] and len(rehearsed) == 1


def test_a_larger_batch_gets_their_memory_if_it_needs_it(graph_device):
    train(models := twins(graph_device), *WARM_UP, (30, 20, 9))
    assert not captured(models[0])


def filler_in(model, monkeypatch, *batches):
    found, make = [], Packing.__init__
    monkeypatch.setattr(
        Packing, "__init__", lambda self, *args: make(self, *args) or found.append(self.filler)
    )
    for lengths in batches:
        loss_of(model, *lengths).backward()
    return found[-len(batches) :]


def test_a_busy_device_gets_no_filler(graph_device, monkeypatch):
    monkeypatch.setattr(cuda, "mark", lambda _: SimpleNamespace(query=lambda: False))
    assert filler_in(twins(graph_device)[0], monkeypatch, *WARM_UP, *WARM_UP) == [0] * 6


def test_deterministic_algorithms_get_no_filler(graph_device, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert filler_in(twins(graph_device)[0], monkeypatch, *WARM_UP) == [0] * 3


def test_filler_stops_when_the_graphs_no_longer_serve(graph_device, monkeypatch):
    train(models := twins(graph_device), *WARM_UP, WARM_UP[0])
    monkeypatch.setenv("POLYKERNEL_CUDA_GRAPHS", "0")
    assert filler_in(models[0], monkeypatch, *WARM_UP) == [11, 0, 0]


def test_other_rows_and_the_losss_keywords(graph_device, monkeypatch):
    train(models := twins(graph_device), *WARM_UP, (5, 6, 7, 8))
    assert_agree(models, lambda model: loss_of(model, 9, 5, 7, num_items_in_batch=18))
    assert counts(models[0], "cuda_graph") == (2, 0)
    assert filler_in(models[0], monkeypatch, (9, 12)) == [0]


@pytest.mark.parametrize("odd", [(17, 16), (18, 18)])
def test_one_odd_batch_leaves_a_fixed_shape_its_graphs(graph_device, monkeypatch, odd):
    monkeypatch.setattr(cuda, "has_room_to_grow", lambda *_: True)
    train(models := twins(graph_device), *[(17, 17)] * 3, odd)
    assert not filler_in(models[0], monkeypatch, *[(17, 17)] * 2)
    assert counts(models[0], "cuda_graph") == (2, 1)


def test_the_graphs_go_with_the_decoders_kernels(graph_device):
    train(models := twins(graph_device), *WARM_UP, WARM_UP[0])
    graphs = weakref.ref(models[0].model._polykernel.resources["cuda_graph"].graphs[0])
    polykernel.restore(models[0].model)
    gc.collect()
    assert graphs() is None


def test_a_backward_that_must_run_the_layers_own_code(graph_device):
    train(
        models := twins(
            graph_device,
        ),
        *WARM_UP,
    )
    gradients = []
    for model in models:
        loss = loss_of(model, 9, 5, 7)
        gradients.append(
            torch.autograd.grad(loss, [*polykernel.restore(model).parameters()], create_graph=True)
        )
    assert all((ours - eager).norm() <= 0.05 * eager.norm() for ours, eager in zip(*gradients, strict=True))


def test_a_change_is_followed_and_captured_again(graph_device):
    train(models := twins(graph_device), *WARM_UP, WARM_UP[0])
    for model in models:
        model.model.layers[1].self_attn.scaling = 3.0
    train(models, *WARM_UP * 5)
    assert counts(models[0], "cuda_graph")[0] >= 2


def test_filler_repeats_the_first_token_and_has_no_gradient():
    packing = Packing(padded(("011", "110"), "cpu")["attention_mask"].bool(), torch.device("cpu"), 6)
    x = torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)
    assert packing.pack(x)[0, 4:].equal(x[0, 1].expand(2, 2))
    assert torch.autograd.gradgradcheck(lambda x: packing.unpack(packing.pack(x).sin()), x)
    (d_packed,) = torch.autograd.grad(packing.unpack(packed := packing.pack(x)).sum(), packed)
    assert d_packed[0, :, 0].tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("mask", ["left", "holes"])
def test_labels_beside_pads_keep_their_way(graph_device, mask):
    train(models := twins(graph_device), *WARM_UP)
    inputs = {**padded(mask, graph_device), "use_cache": False}
    assert_close(*(stepped(model, inputs) for model in models))
    assert counts(models[0], "cuda_graph") == (0, 1)


@pytest.mark.parametrize("lora", [False, True])
def test_dropout_gets_no_filler(graph_device, monkeypatch, lora):
    """A seed must draw the same masks, however the device and the host keep pace."""
    model = adapted(causal_lm("llama"), lora_dropout=0.1) if lora else causal_lm("gpt2")
    assert filler_in(polykernel.kernelize(model.to(graph_device).train()), monkeypatch, *WARM_UP) == [0] * 3


def test_a_dense_mask_keeps_the_filler_apart():
    real = padded(("110", "111"), "cpu")["attention_mask"].bool()
    layout = Layout(real, None, Visibility(True), torch.bool, real.device, Packing(real, real.device, 7))
    blocks = torch.ones(2, 2).tril(), torch.ones(3, 3).tril(), torch.ones(2, 2)
    assert layout.dense_of_packed()[0, 0].equal(torch.block_diag(*blocks).bool())
