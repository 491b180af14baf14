"""The operators on DTensors, against their references on whole tensors in float64."""

from collections import Counter
from functools import partial

import pytest
import torch
from setups.training import assert_near, whole
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from polykernel import ops, use_backend

WHOLE, CLASSES = Replicate(), 37  # The shards are unequal.


def results(function, tensors):
    """The outputs, and the gradients for uneven incoming ones."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    outputs = function(**leaves)
    outputs = [whole(output) for output in (outputs if isinstance(outputs, tuple) else [outputs])]
    weighted = (out * torch.arange(1, 1 + out.numel()).cos().view(out.shape).to(out) for out in outputs)
    sum(each.sum() for each in weighted).backward()
    found = dict(enumerate(outputs)) | {name: whole(leaf.grad) for name, leaf in leaves.items()}
    return {name: value.float() for name, value in found.items()}


def assert_as_whole(mesh, seen, function, layouts, dtype=torch.float32, tolerance=1e-5):
    """Returns whether only kernels ran."""
    tensors = {name: torch.randn(shape).to(mesh.device_type, dtype) for name, (shape, _) in layouts.items()}
    with use_backend("reference"):
        expected = results(function, {name: tensor.double() for name, tensor in tensors.items()})
    seen.clear()
    spread = {name: distribute(tensor, mesh, layouts[name][1]) for name, tensor in tensors.items()}
    assert_near(results(function, spread), expected, tolerance)
    return seen["reference"] == 0


def distribute(tensor, mesh, placement):
    if placement.is_partial():
        return DTensor.from_local(tensor / mesh.size(), mesh, [placement])
    return distribute_tensor(tensor, mesh, [placement])


def rotate(q, k):
    tables = [torch.arange(32.0, device=q.device).view(1, 4, 8).cos().to(q.dtype)] * 2
    return ops.rope(
        q, k, *(distribute(t, q.device_mesh, WHOLE) if isinstance(q, DTensor) else t for t in tables)
    )


ROWS, COLUMNS, WEIGHT = ((2, 4, 8), Shard(1)), ((2, 4, 8), Shard(2)), ((8,), WHOLE)
LAYERS = {
    "norm of rows": (ops.rms_norm, {"x": ROWS, "weight": WEIGHT}, True),
    "replicated norm": (ops.rms_norm, {"x": ((2, 8), WHOLE), "weight": WEIGHT}, True),
    "layer norm": (ops.layer_norm, {"x": ROWS, "weight": WEIGHT, "bias": WEIGHT}, True),
    "add and norm": (ops.add_rms_norm, {"x": ROWS, "residual": ROWS, "weight": WEIGHT}, True),
    "gated columns": (ops.swiglu, {"gate": COLUMNS, "up": COLUMNS}, True),
    "rotated heads": (rotate, {"q": ((2, 4, 4, 8), Shard(1)), "k": ((2, 2, 4, 8), Shard(1))}, True),
    "norm of columns": (ops.rms_norm, {"x": COLUMNS, "weight": WEIGHT}, False),
    "norm of a sum": (ops.rms_norm, {"x": ((2, 8), Partial()), "weight": WEIGHT}, False),
    "sharded weight": (ops.rms_norm, {"x": ROWS, "weight": ((8,), Shard(0))}, False),
    "packed columns": (ops.silu_and_mul, {"x": COLUMNS}, False),
    "unlike halves": (ops.swiglu, {"gate": COLUMNS, "up": ROWS}, False),
    "rotated positions": (rotate, {"q": ((2, 4, 4, 8), Shard(2)), "k": ((2, 2, 4, 8), Shard(2))}, False),
}


@pytest.mark.parametrize(("function", "layouts", "is_local"), LAYERS.values(), ids=LAYERS)
def test_kernels_run_where_a_rank_needs_no_other(mesh, seen, function, layouts, is_local):
    assert assert_as_whole(mesh, seen, function, layouts) == is_local


def test_compiled(mesh):
    def block(x, weight, linear_weight):
        return ops.linear_cross_entropy(ops.rms_norm(x, weight), linear_weight, target)

    def compiled_if_spread(x, **others):
        run = torch.compile(block, backend="aot_eager", fullgraph=True) if isinstance(x, DTensor) else block
        return run(x, **others)

    target = targets(mesh).remainder(36)
    layouts = {"x": ((2, 6, 8), Shard(1)), "weight": WEIGHT, "linear_weight": ((36, 8), Shard(0))}
    assert_as_whole(mesh, Counter(), compiled_if_spread, layouts)


def head(classes=CLASSES, input=WHOLE):
    return {
        "input": ((2, 6, 8), input),
        "linear_weight": ((classes, 8), Shard(0)),
        "linear_bias": ((classes,), Shard(0)),
    }


def targets(mesh):
    return torch.tensor([[0, 18, 19, 36, -100, 5], [20, -100, 1, 35, 18, 19]], device=mesh.device_type)


LOSSES = [
    {},
    {"reduction": "sum", "workspace_bytes": 512},
    {"reduction": "none", "z_loss": 0.1},
    {"softcap": 2.0, "logit_scale": 0.7, "z_loss": 0.1},
    {"logit_scale": 20.0},
    {"weight": torch.linspace(1, 3, CLASSES)},
    {"label_smoothing": 0.2},
]


@pytest.mark.parametrize("options", LOSSES, ids=lambda options: "+".join(options))
def test_the_loss_of_a_sharded_vocabulary(mesh, seen, options):
    options = options | ({"weight": options["weight"].to(mesh.device_type)} if "weight" in options else {})
    loss = partial(ops.linear_cross_entropy, target=targets(mesh), **options)
    assert assert_as_whole(mesh, seen, loss, head(input=Shard(1)))
    assert seen["sharded"] == ("label_smoothing" not in options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float16, 0.003)], ids=str)
def test_half_precision_in_many_chunks(mesh, seen, dtype, tolerance):
    loss = partial(ops.linear_cross_entropy, target=targets(mesh), workspace_bytes=1)
    assert assert_as_whole(mesh, seen, loss, head(), dtype, tolerance)


@pytest.mark.parametrize("entropy", [False, True])
def test_log_probs(mesh, seen, entropy):
    log_probs = partial(ops.linear_log_probs, target=targets(mesh), temperature=0.8, return_entropy=entropy)
    assert assert_as_whole(mesh, seen, log_probs, head())


def test_an_ignored_class_that_exists(mesh, seen):
    loss = partial(ops.linear_cross_entropy, target=targets(mesh).clamp(min=0), ignore_index=19)
    assert assert_as_whole(mesh, seen, loss, head())


def spread_head(mesh, classes=CLASSES):
    layouts = head(classes).items()
    return {n: distribute(torch.randn(shape), mesh, place).requires_grad_() for n, (shape, place) in layouts}


def test_every_label_ignored(mesh):
    tensors, target = spread_head(mesh), torch.full_like(targets(mesh), -100)
    assert whole(ops.linear_cross_entropy(**tensors, target=target)).isnan()
    (loss := ops.linear_cross_entropy(**tensors, target=target, reduction="sum")).backward()
    assert not any(whole(tensor).any() for tensor in (loss, *(each.grad for each in tensors.values())))


def test_statistics(mesh):
    tensors, target = spread_head(mesh), targets(mesh)
    found = ops.linear_cross_entropy(**tensors, target=target, return_stats=True).predicted_tokens
    logits = torch.nn.functional.linear(*map(whole, tensors.values()))
    assert torch.equal(whole(found), logits.argmax(-1).where(target >= 0, -1))


def test_a_target_out_of_range(mesh):
    if mesh.device_type != "cpu":
        pytest.skip("a device assertion would end the process")
    with pytest.raises(IndexError, match="Target 36 is out of bounds"):
        ops.linear_cross_entropy(**spread_head(mesh, 36), target=targets(mesh))


def test_ranks_exchange_nothing_as_large_as_the_logits(mesh):
    tensors, target = spread_head(mesh, 4000), targets(mesh)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        ops.linear_cross_entropy(**tensors, target=target).backward()
    collectives = [event for event in profile.events() if event.name.startswith(("gloo:", "nccl:"))]
    sizes = [torch.Size(shape).numel() for event in collectives for shape in event.input_shapes]
    assert mesh.size() == 1 or 0 < max(sizes) <= tensors["input"].numel()
