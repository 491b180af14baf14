"""What is particular to `generate` on the CPU. The other decoding tests run there too, marked slow."""

import copy
import gc
import weakref

import pytest
import torch
from layers.batches import counts, reasons
from layers.generating import NEW, assert_agree, generated, programs, twins
from layers.models import mixture

import polykernel
from polykernel.layers.decode import cache, host, runner
from polykernel.layers.decode.fusion.uses import name_of
from support.graphs import only_on_host

pytest.importorskip("transformers")


@only_on_host
@pytest.mark.parametrize("lora", [False, True])
def test_no_python_runs_between_the_layers_kernels(place, monkeypatch, lora):
    runs, call_all = [], host._call_all
    monkeypatch.setattr(host, "_call_all", lambda kernels: runs.append(1) or call_all(kernels))
    assert_agree(models := twins(place, "qwen3", lora=lora))
    assert counts(models[0], "decoding") == (1, 0)
    # The first layer's input, the rotary tables and the first residual come from torch's operators.
    assert NEW - 3 <= len(runs) <= 3 * (NEW - 3)


@only_on_host
def test_no_step_is_taken_in_vain(place, monkeypatch):
    (model, eager), steps, replay = twins(place), [], host.Graph.replay
    generated(model, rows=1)
    monkeypatch.setattr(host.Graph, "replay", lambda graph: steps.append(1) or replay(graph))
    end = int(generated(eager, rows=1).sequences[0, -8])
    made = generated(model, rows=1, eos_token_id=end).sequences.shape[1] - 7
    assert 1 < made < NEW and len(steps) == made - 1


def test_it_waits_until_a_trace_will_pay():
    model, _ = models = twins(torch.device("cpu"), layers=1)
    assert_agree(models, max_new_tokens=40)
    assert counts(model, "decoding") == (0, 1) and "too short" in reasons(model, "decoding")
    assert_agree(models, max_new_tokens=40)
    assert counts(model, "decoding") == (1, 1)


@only_on_host
def test_weights_may_move_between_two_steps(place, monkeypatch):
    (model, _), replay, freed = (models := twins(place)), host.Graph.replay, []

    def move_and_replay(graph):
        for weight in model.parameters():
            if not weight.is_shared():
                weight.share_memory_()
                freed.append(torch.full_like(weight, torch.nan))  # Likely where it was.
        replay(graph)

    monkeypatch.setattr(host.Graph, "replay", move_and_replay)
    assert_agree(models)
    assert freed


@only_on_host
def test_experts_keep_their_own_kernels(place):
    torch.manual_seed(0)
    eager = mixture("mixtral", initializer_range=0.2).eval()
    assert_agree((model := polykernel.kernelize(copy.deepcopy(eager)), eager), rows=1)
    assert {"expert_product", "matvec"} <= {*map(name_of, programs(model)[-1].nodes)}


@only_on_host
def test_more_rows_than_the_kernel_takes(place):
    assert_agree(models := twins(place, layers=1), rows=17)
    assert counts(models[0], "decoding") == (1, 0)


@only_on_host
def test_it_holds_neither_weights_nor_a_large_cache(place, monkeypatch):
    held, capture = [], host.Graph.capture

    def noting(graph, program, inputs):
        held.append(weakref.ref(inputs[0, 0]))
        return capture(graph, program, inputs)

    monkeypatch.setattr(host.Graph, "capture", noting)
    monkeypatch.setattr(runner, "_KEPT_BYTES", 0)
    generated(model := twins(place)[0], return_dict_in_generate=False)
    weight = model.model.layers[1].mlp.up_proj.weight
    held.append(weakref.ref(weight.untyped_storage()))
    weight.data = weight.data.clone()
    gc.collect()
    assert len(held) > 1 and not any(each() is not None for each in held)


@only_on_host
def test_the_cache_is_grown_and_given_back_layer_by_layer(place, monkeypatch):
    generated(model := twins(place, layers=3)[0])
    made, alive, allocate, read = [], [], cache.StaticCache.allocate, cache._read

    def count():
        alive.append(sum(each() is not None for each in made))

    def allocating(*args):
        made.append(weakref.ref((pair := allocate(*args))[0]))
        count()
        return pair

    monkeypatch.setattr(cache.StaticCache, "allocate", allocating)
    monkeypatch.setattr(cache, "_read", lambda *args: count() or read(*args))
    generated(model)
    assert len(made) > 3 and max(alive) == 4 and alive[-1] == 1
