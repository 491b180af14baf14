"""What the fused head promises: its work, its memory, and gradients that are made ahead of backward."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from polykernel import ops
from polykernel.measure.memory import peak_bytes
from polykernel.ops.loss import chunks, layout, loop, reference
from polykernel.ops.loss.loop import kept_tokens
from support import accuracy

FUNCTIONS = ["linear_cross_entropy", "linear_log_probs"]


def head(device, tokens=12, hidden=8, classes=20, dtype=torch.float32):
    x, weight = torch.randn(tokens, hidden, device=device), torch.randn(classes, hidden, device=device)
    target = torch.randint(classes, (tokens,), device=device)
    target[::4] = -100
    return accuracy.leaves([x, weight * hidden**-0.5, target], dtype=dtype)


@pytest.fixture
def multiplied(monkeypatch):
    """The multiplications in each GEMM that has run."""
    counts, mm, addmm_ = [], torch.mm, torch.Tensor.addmm_

    def counted(function, first):
        def call(*args, **kwargs):
            counts.append(args[first].numel() * args[first + 1].shape[1])
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(torch, "mm", counted(mm, 0))
    monkeypatch.setattr(torch.Tensor, "addmm_", counted(addmm_, 1))
    return counts


@pytest.mark.parametrize(
    ("options", "dtype", "needs", "gemms"),
    [
        ({}, torch.bfloat16, [0, 1], 3),
        ({"reduction": "sum", "z_loss": 0.1, "workspace_bytes": 600}, torch.float32, [0, 1], 3),
        ({}, torch.float32, [0], 2),
        ({}, torch.float32, [1], 2),
        ({}, torch.float32, [], 1),
        ({"reduction": "none"}, torch.float32, [0, 1], 4),
        ({}, torch.float16, [0, 1], 4),
    ],
)
def test_only_needed_gemms_over_kept_tokens(native_device, multiplied, options, dtype, needs, gemms):
    accuracy.run(ops.linear_cross_entropy, head(native_device, dtype=dtype), options, needs)
    assert sum(multiplied) == gemms * 9 * 8 * 20


@given(st.lists(st.booleans(), min_size=1, max_size=14), st.integers(1, 5), st.sampled_from([4, 20]))
def test_any_tokens_ignored_in_chunks_of_any_size(native_device, ignored, chunk, classes):
    x, weight, target = head(native_device, len(ignored), classes=classes)
    target = target.abs().remainder(classes).masked_fill(torch.tensor(ignored, device=native_device), -100)
    options = {"reduction": "sum", "workspace_bytes": chunk * 160}
    both = (accuracy.run(f.linear_cross_entropy, [x, weight, target], options)[0] for f in (ops, reference))
    torch.testing.assert_close(*both)


def test_the_loop_takes_another_row_loss(native_device):
    x, weight, target = head(native_device, tokens=13)
    kept = kept_tokens(target, -100)

    def squared_norm(logits, gradient, padding, tokens):
        tokens.losses.copy_(logits.square().sum(1))
        gradient.copy_(2 * logits)

    tokens, needs = layout.Tokens(target[kept], losses=x.new_empty(len(kept))), layout.HeadNeeds(True, True)
    plan = chunks.plan_loop(weight.shape, 4, 4 * 128, needs, False, None, len(kept), gathers=True)
    with torch.no_grad():
        gradients = loop.ChunkLoop(
            layout.Head(x, weight, None), tokens, kept, needs, plan, squared_norm
        ).run()
    losses = functional.linear(x[kept], weight).square().sum(1)
    assert plan.tokens < len(kept)
    expected = losses, *torch.autograd.grad(losses.sum(), (x, weight))
    torch.testing.assert_close((tokens.losses, *gradients[:2]), expected)


def test_a_layout_that_was_checked_does_not_excuse_another_call(native_device):
    x, weight, target = head(native_device)
    classes = torch.ones(20, device=native_device, requires_grad=True)
    with torch.no_grad():
        ops.linear_cross_entropy(x, weight, target, weight=classes, ignore_index=-100)
        with pytest.raises(TypeError, match="ignore_index"):
            ops.linear_cross_entropy(x, weight, target, weight=classes, ignore_index=-100.0)
    with pytest.raises(ValueError, match="weight must not require a gradient"):
        ops.linear_cross_entropy(x, weight, target, weight=classes, ignore_index=-100)
    scale = torch.tensor(1.0)
    for value in (1.0, 0.5):
        actual = ops.linear_cross_entropy(x, weight, target, logit_scale=scale.fill_(value))
        torch.testing.assert_close(
            actual, reference.linear_cross_entropy(x, weight, target, logit_scale=value)
        )


def test_backward_does_not_look_for_ignored_tokens_again(native_device, monkeypatch):
    searches, nonzero = [], torch.Tensor.nonzero
    monkeypatch.setattr(torch.Tensor, "nonzero", lambda mask: searches.append(1) or nonzero(mask))
    accuracy.run(ops.linear_log_probs, head(native_device))
    assert len(searches) == 1


def test_a_second_backward_recomputes(native_device, multiplied):
    x, weight, target = head(native_device)
    loss = ops.linear_cross_entropy(x, weight, target)
    expected = torch.autograd.grad(reference.linear_cross_entropy(x, weight, target), (x, weight))
    for factor, gemms in [(3.0, 3), (0.5, 6)]:
        actual = torch.autograd.grad(loss * factor, (x, weight), retain_graph=True)
        torch.testing.assert_close(actual, [gradient * factor for gradient in expected])
        assert len(multiplied) == gemms


def test_each_token_keeps_its_own_upstream_gradient(device):
    x, weight = torch.ones(2, 1, device=device), torch.zeros(2, 1, device=device, requires_grad=True)
    losses = ops.linear_cross_entropy(x, weight, torch.tensor([0, 0], device=device), reduction="none")
    losses.backward(torch.tensor([0.0, 1.0], device=device))
    assert weight.grad.flatten().tolist() == [-0.5, 0.5]


@pytest.mark.parametrize("needs", [[0], [1], [3], [0, 3], [0, 1, 3]], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_bias_gradient_with_any_inputs_frozen(native_device, name, needs):
    def with_bias(function):
        return lambda x, w, t, b: function(x, w, t, linear_bias=b, logit_scale=0.5, workspace_bytes=900)

    for dtype in (torch.float32, torch.bfloat16):
        args = [*head(native_device, dtype=dtype), torch.randn(20, device=native_device, dtype=dtype)]
        accuracy.check(with_bias(getattr(ops, name)), with_bias(getattr(reference, name)), args, needs=needs)


def test_the_upstream_factor_is_not_rounded(device):
    x, weight, target = head(device, hidden=64, dtype=torch.bfloat16)
    plain, scaled = (
        torch.autograd.grad(ops.linear_cross_entropy(x, weight, target) * factor, weight)[0]
        for factor in (1, 1.003)
    )
    assert torch.equal(scaled, (plain.float() * 1.003).bfloat16())


def test_fp16_gradients_survive_until_the_loss_scale(native_device):
    x, weight, target = head(native_device, tokens=256, classes=50000, dtype=torch.float16)
    target = target.where(target < 0, target % 10)

    def rare_rows(function, *args):
        return torch.autograd.grad(function(*args, target) * 1024, args[1])[0][10:].float()

    exact = rare_rows(reference.linear_cross_entropy, *accuracy.leaves([x, weight], dtype=torch.float32))
    assert (rare_rows(ops.linear_cross_entropy, x, weight) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("count", [2, 4, 8, 16, 203])
def test_many_chunks_keep_the_weight_gradient_accurate(native_device, count):
    x, weight, target = head(native_device, tokens=count * 32, hidden=32, classes=256, dtype=torch.bfloat16)

    def d_weight(function, dtype=None, **options):
        args = accuracy.leaves([x, weight, target.abs()], dtype=dtype)
        return torch.autograd.grad(function(*args, **options), args[1])[0].double()

    exact = d_weight(reference.linear_cross_entropy, torch.float64)
    ours = d_weight(ops.linear_cross_entropy, workspace_bytes=32 * 256 * 2)
    assert (ours - exact).norm() <= 2 * (d_weight(reference.linear_cross_entropy) - exact).norm()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_memory_beyond_the_gradients_is_the_workspace(native_device, name):
    workspace = 2**20
    for tokens in (256, 2560):
        x, weight, target = head(native_device, tokens, hidden=16, classes=4096)

        def step(x=x, weight=weight, target=target):
            getattr(ops, name)(x, weight, target, workspace_bytes=workspace).sum().backward()

        step()  # The BLAS allocates its own workspace once.
        x.grad = weight.grad = None
        vectors = 64 * tokens + 2**13
        assert peak_bytes(step, native_device) <= x.nbytes + weight.nbytes + workspace + vectors


@given(*[st.integers(1, 10**6)] * 3, st.integers(1, 2**30), st.sampled_from([2, 4]), st.booleans())
def test_chunks_exceed_the_workspace_only_for_accuracy(tokens, hidden, classes, workspace, itemsize, sums):
    plan = chunks.plan_chunks(
        tokens=tokens, hidden=hidden, classes=classes, itemsize=itemsize, workspace=workspace,
        extra=hidden * itemsize, sums_weight=sums,
    )  # fmt: skip
    token_bytes, rounds = (plan.stride + hidden) * itemsize, sums and itemsize == 2
    extra = 4 * classes * hidden
    assert plan.stride >= classes
    assert (
        plan.tokens * token_bytes + bool(plan.group) * extra <= max(workspace, token_bytes) + rounds * extra
    )
    assert not rounds or plan.group or plan.tokens * chunks.LARGE_HEAD_ROUNDINGS >= tokens


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_with_ignored_labels_and_new_lengths(native_device, name):
    torch.compiler.reset()
    compiled = torch.compile(getattr(ops, name), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (12, 17):
        with torch.compiler.set_stance("default" if tokens == 12 else "fail_on_recompile"):
            accuracy.check(compiled, getattr(reference, name), head(native_device, tokens), {"softcap": 4.0})


def test_inductor_gives_eagers_gradients(native_device):
    def step(function):
        return lambda x, weight, target: 3 * function(x.sin(), weight, target, z_loss=0.1)

    torch.compiler.reset()
    compiled, args = torch.compile(step(ops.linear_cross_entropy), fullgraph=True), head(native_device)
    expected, _ = accuracy.run(step(reference.linear_cross_entropy), args)
    torch.testing.assert_close(accuracy.run(compiled, args)[0], expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_host_waits_once_and_never_in_a_graph(gpu, name):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA graphs")
    args = head(gpu, dtype=torch.bfloat16)

    def step():
        x, weight, target = accuracy.leaves(args)
        return torch.autograd.grad(getattr(ops, name)(x, weight, target).sum() * 3, (x, weight))

    step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(warning.message) for warning in caught) == 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    args[2].copy_(args[2].roll(1))
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0.02, atol=0.02)


def test_entropy_with_masked_classes(device):
    x, weight, target = head(device, tokens=3)
    bias = torch.zeros(20, device=device)
    bias[5:] = -float("inf")
    args, options = (
        [x, weight, target.where(target < 0, target % 5)],
        {"linear_bias": bias, "return_entropy": True},
    )
    actual, upstream = accuracy.run(ops.linear_log_probs, args, options)
    small = [x, weight[:5], args[2]]
    expected, _ = accuracy.run(reference.linear_log_probs, small, {"return_entropy": True}, upstream=upstream)
    torch.testing.assert_close(actual, [*expected[:3], functional.pad(expected[3], (0, 0, 0, 15))])


def test_the_entropy_alone_has_a_gradient(device):
    def entropy(function):
        return lambda *args: function(*args, return_entropy=True, temperature=0.7)[1]

    accuracy.check(entropy(ops.linear_log_probs), entropy(reference.linear_log_probs), head(device, tokens=4))


def test_temperature_divides_the_capped_logits(native_device):
    x, weight, target = head(native_device)
    logits = 2 * torch.tanh(0.5 * functional.linear(x, weight) / 2) / 0.7
    actual = ops.linear_log_probs(x, weight, target, logit_scale=0.5, softcap=2.0, temperature=0.7)
    torch.testing.assert_close(actual, -functional.cross_entropy(logits, target, reduction="none"))


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="needs torch 2.13")
def test_pytorchs_arguments(native_device, multiplied):
    x, weight, target = head(native_device, classes=32)
    options = {"linear_bias": weight[:, 0], "weight": weight[:, 1].detach().abs(), "ignore_index": None}
    call = {
        "input": x,
        "linear_weight": weight,
        "target": target.abs() % 32,
        "label_smoothing": 0.1,
        **options,
    }
    actual = ops.linear_cross_entropy(**call, options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4))
    assert max(multiplied) == 4 * 8 * 32
    torch.testing.assert_close(actual, functional.linear_cross_entropy(**call))
