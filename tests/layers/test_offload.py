"""Checkpoints on the host. On the CPU, its own memory stands in for the host's."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from layers.adapters import checkpointed, lora_twins, tokens
from layers.batches import assert_close, assert_same_step, counts, padded, reasons, stepped
from layers.models import causal_lm

import polykernel
from polykernel.layers.stack import offload, pinned


@pytest.fixture
def place(native_device, monkeypatch):
    for module in (offload, pinned):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1024)
    if native_device.type == "cpu":
        monkeypatch.setattr(offload, "has_own_memory", lambda _: True)
        monkeypatch.setattr(torch.cpu.Stream, "record_event", lambda _: object(), raising=False)
        monkeypatch.setattr(torch.cpu.Stream, "wait_event", lambda *_: None, raising=False)
    return native_device


def pair(device, reentrant=False, offload=True):
    return [
        checkpointed(each, reentrant) for each in lora_twins(causal_lm("llama", 4), device, offload=offload)
    ]


def pool_of(model):
    return next(
        each for name, each in model.model.model._polykernel.resources.items() if name[0] == "offload"
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_steps_agree_and_reuse_the_memory(place, reentrant):
    models, sizes = pair(place, reentrant), []
    for inputs in (tokens(place, length=30), padded("right", place), tokens(place, length=17)):
        assert_same_step(models, inputs)
        sizes.append(len(pool_of(models[0]).free))
    assert counts(models[0], "offload") == (3, 0)
    assert sizes[0] == sizes[1] == sizes[2] > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_checkpoints_leave_the_device(place, reentrant):
    alive = []
    for model in pair(place, reentrant):
        storages = []
        for layer in model.model.model.layers[1:]:
            layer.register_forward_pre_hook(
                lambda _, args, found=storages: found.append(weakref.ref(args[0].untyped_storage()))
            )
        loss = model(**tokens(place)).loss
        alive.append(sum(each() is not None for each in storages))
        loss.backward()
    assert alive == [1, 3]  # Backward begins with the last.


def test_two_forwards_a_second_backward_and_a_dropped_loss(place):
    results = []
    for model in pair(place):
        first, second = (model(**tokens(place, length=length)).loss for length in (9, 20))
        model(**tokens(place, length=5))
        first.backward(retain_graph=True)
        (first + second).backward()
        results.append([each.grad for each in model.parameters() if each.requires_grad])
    assert_close(*results)


def test_a_checkpoint_that_is_overwritten_raises(place):
    for model in pair(place):
        inputs = []
        model.model.model.layers[1].register_forward_pre_hook(
            lambda _, args, seen=inputs: seen.append(args[0])
        )
        loss = model(**tokens(place)).loss
        inputs[0].detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_what_the_host_cannot_spare_stays(place, monkeypatch):
    room = iter([2**20] * 2)
    monkeypatch.setattr(pinned, "spare_host_bytes", lambda: next(room, 0))
    assert_same_step(models := pair(place), tokens(place))
    assert len(pool_of(models[0]).free) == 2 * 3
    assert "no memory to spare" in reasons(models[0], "offload")


@pytest.mark.parametrize(("option", "total", "expected"), [(None, 2**16, 1), (None, 2**18, 0), (False, 1, 0)])
def test_by_default_only_a_crowded_device_offloads(place, option, total, expected, monkeypatch):
    monkeypatch.setattr(offload, "device_bytes", lambda _: total)
    monkeypatch.setattr(torch.get_device_module(place), "memory_allocated", lambda _: 0, raising=False)
    stepped(model := pair(place, offload=option)[0], tokens(place))
    assert sum(each.calls for each in polykernel.report(model).replaced if each.kind == "offload") == expected


def test_the_option_is_checked_and_copied(place):
    with pytest.raises(TypeError, match="offload must be True, False or None"):
        polykernel.kernelize(causal_lm("llama"), offload="yes")
    stepped(model := pair(place)[0], tokens(place))
    stepped(twin := copy.deepcopy(model), tokens(place))
    assert counts(twin, "offload") == (1, 0)


@pytest.mark.parametrize(
    ("line", "files", "spare"),
    [
        (
            "0::/job/step",
            {"job/memory.max": 400, "job/memory.current": 250, "job/step/memory.max": "max"},
            80,
        ),
        ("4:memory:/gone", {"memory/memory.limit_in_bytes": 400, "memory/memory.usage_in_bytes": 350}, -30),
        ("0::/", {}, 650),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, files, spare):
    import psutil

    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
        (tmp_path / name).with_name("memory.stat").write_text("inactive_file 30\ntotal_inactive_file 20\n")
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    monkeypatch.setattr(pinned, "_CGROUPS", tmp_path)
    monkeypatch.setattr(pinned, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=900))
    assert pinned.spare_host_bytes() == spare
