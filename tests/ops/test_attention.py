"""Attention within documents, beyond what the catalogue's tests cover."""

from collections import Counter
from functools import partial
from itertools import accumulate

import numpy
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import polykernel
from polykernel import ops
from polykernel._compat import attention as aten
from polykernel.ops._documents import assert_valid
from polykernel.ops.attention import documents, flash, operators, sdpa
from polykernel.ops.attention.documents import Documents, Visibility, attend
from polykernel.ops.attention.layout import WINDOW_BLOCK
from support import accuracy
from support.flash import dense_attention, flash_on_the_cpu


def bounds(lengths, device="cpu", dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device=device)


def inputs(tokens, device, dtype=torch.float32, heads=(4, 2), dims=(16, 16)):
    shapes = (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1])
    generator = torch.Generator().manual_seed(tokens)
    return [torch.randn(tokens, *shape, generator=generator).to(device, dtype) for shape in shapes]


def assert_like_dense(function, tensors, cu_seqlens, cu_keys=None, **options):
    """Outputs and gradients, against one mask over all tokens in float64."""

    def dense(*tensors):
        return dense_attention(*tensors, cu_seqlens, cu_seqlens if cu_keys is None else cu_keys, **options)[0]

    actual, upstream = accuracy.run(function, tensors)
    exact, _ = accuracy.run(dense, [x.cpu() for x in tensors], dtype=torch.float64, upstream=upstream)
    assert {result.dtype for result in actual} == {tensors[0].dtype}
    share = max(3 * torch.finfo(tensors[0].dtype).eps, 1e-5)
    for ours, wide in zip(actual, exact, strict=True):
        limit = share * (1 + wide.abs().max().item()) if wide.numel() else 0
        torch.testing.assert_close(ours.cpu().double(), wide, rtol=0, atol=limit)


def check(tensors, cu_seqlens, **options):
    function = partial(ops.varlen_attention, cu_seqlens=cu_seqlens, **options)
    assert_like_dense(function, tensors, cu_seqlens, **options)


def check_attend(tensors, lengths, key_lengths=None, causal=True, window=None, scale=None):
    queries = Documents(lengths, tensors[0].device)
    keys = queries if key_lengths is None else Documents(key_lengths, tensors[0].device)
    function = partial(attend, queries=queries, keys=keys, sees=Visibility(causal, window), scale=scale)
    options = {"causal": causal, "window": window, "scale": scale}
    assert_like_dense(function, tensors, bounds(lengths), bounds(keys.lengths), **options)


@pytest.fixture(params=["own choice", "sdpa", "flash stand-in"])
def kernels(request, monkeypatch, native_device):
    """A device on which the operator takes each of its ways, and the dtypes that this way takes."""
    if request.param == "flash stand-in":
        if native_device.type != "cpu":
            pytest.skip("the real kernel is there")
        with flash_on_the_cpu(monkeypatch):
            yield native_device, [torch.float16, torch.bfloat16]
        return
    if request.param == "sdpa":
        monkeypatch.setattr(operators, "kernels_for", lambda *_: sdpa)
        monkeypatch.setattr(documents, "has_flash", lambda *_: False)
    yield native_device, [torch.float32, torch.bfloat16]


LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    lambda x: torch.nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2],
    lambda x: x[:, :1].expand_as(x),
    lambda x: x[:1].expand_as(x),
]
SOME_LENGTHS = st.lists(st.sampled_from([0, 1, 2, 7, 7, 20, WINDOW_BLOCK + 9]), max_size=4).filter(
    lambda lengths: sum(lengths) < 2 * WINDOW_BLOCK
)


@pytest.mark.parametrize("entrance", ["operator", "attend"])
@settings(max_examples=20)
@example([1], (4, 2), (16, 16), True, None, None, [0, 0, 0], 1)
@example([0, 1, 0], (4, 2), (16, 16), True, None, None, [0, 0, 0], 1)
@example([2 * WINDOW_BLOCK + 1, 3], (2, 1), (8, 8), False, WINDOW_BLOCK + 2, None, [0, 0, 0], 0)
@example([WINDOW_BLOCK + 1] * 2, (2, 1), (8, 8), True, 10, None, [0, 0, 0], 1)
@given(
    SOME_LENGTHS,
    st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]),
    st.sampled_from([(16, 16), (8, 8), (12, 12), (24, 8), (5, 9)]),
    st.booleans(),
    st.sampled_from([None, None, 1, 2, 7, 19, WINDOW_BLOCK, 2**40]),
    st.sampled_from([None, 0.1]),
    st.lists(st.integers(0, len(LAYOUTS) - 1), min_size=3, max_size=3),
    st.integers(0, 1),
)
def test_random_calls(kernels, entrance, lengths, heads, dims, causal, window, scale, layouts, dtype):
    device, dtypes = kernels
    tensors = inputs(sum(lengths), device, dtypes[dtype], heads, dims)
    tensors = [LAYOUTS[layout](x) for layout, x in zip(layouts, tensors, strict=True)]
    if entrance == "attend":
        check_attend(tensors, lengths, causal=causal, window=window, scale=scale)
    else:
        cu_seqlens = bounds(lengths, device, (torch.int32, torch.int64)[len(lengths) % 2])
        check(tensors, cu_seqlens, causal=causal, window=window, scale=scale)


@pytest.mark.parametrize("keys", [(4, 4, 9), (4, 0, 9), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("queries", [(3, 3, 6), (1, 1, 1), (0, 5, 2)], ids=str)
def test_queries_and_keys_of_other_lengths(kernels, queries, keys):
    device, (dtype, _) = kernels
    tensors = inputs(sum(queries), device, dtype)[0], *inputs(sum(keys), device, dtype)[1:]
    check_attend(tensors, queries, keys, causal=False)


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference_of_a_graph_that_cannot_read_the_lengths(causal):
    options = {"causal": causal, "window": 3, "scale": 0.4}
    function = torch.compile(partial(ops.varlen_attention, **options), fullgraph=True, backend="eager")
    tensors, cu_seqlens = inputs(12, "cpu", torch.float64), bounds([5, 0, 7])
    assert_like_dense(lambda *tensors: function(*tensors, cu_seqlens), tensors, cu_seqlens, **options)
    with pytest.raises(RuntimeError, match="cu_seqlens must start at 0"):
        function(*tensors, bounds([5, 0, 6]))


def test_the_cpu_gives_sdpas_bits():
    def by_sdpa(*tensors):
        parts = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in tensors), strict=True)
        outputs = [scaled_dot_product_attention(*part, is_causal=True, enable_gqa=True) for part in parts]
        return torch.cat(outputs, 2)[0].transpose(0, 1)

    lengths = [40, 17, 90]
    ours, tensors = partial(ops.varlen_attention, cu_seqlens=bounds(lengths)), inputs(sum(lengths), "cpu")
    torch.testing.assert_close(*(accuracy.run(f, tensors)[0] for f in (ours, by_sdpa)), rtol=0, atol=0)


def test_a_nan_stays_in_its_document(native_device):
    q, k, v = inputs(40, native_device, torch.bfloat16)
    q[0] = k[4] = v[39] = torch.nan
    output = ops.varlen_attention(q, k, v, bounds([3, 4, 13, 20]), causal=False)
    assert (
        output.isnan().all(2).all(1).tolist()
        == [True, False, False] + [True] * 4 + [False] * 13 + [True] * 20
    )


class Watch(TorchDispatchMode):
    """The calls of each of torch's operators, and the largest storage that any returned."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = Counter(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "polykernel":
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        result = operator(*args, **(kwargs or {}))
        self.calls[operator.overloadpacket.__name__] += 1
        for each in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(each, torch.Tensor):
                self.largest = max(self.largest, each.untyped_storage().nbytes() // each.element_size())
        return result


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("entrance", ["operator", "attend"])
def test_the_cpu_runs_forward_once_and_holds_nothing_quadratic(entrance, window):
    tokens, sees = 4 * WINDOW_BLOCK, Visibility(True, window)
    q, k, v = tensors = accuracy.leaves(map(LAYOUTS[2], inputs(tokens, "cpu", heads=(2, 1), dims=(8, 4))))
    with Watch() as watch:
        if entrance == "attend":
            output = attend(q, k, v, *[Documents([tokens], q.device)] * 2, sees, None)
        else:
            output = ops.varlen_attention(q, k, v, bounds([tokens]), window=window)
        torch.autograd.grad(output.sum(), tensors)
    kernel = "_scaled_dot_product_flash_attention_for_cpu"
    assert watch.calls[kernel] == watch.calls[f"{kernel}_backward"] == (4 if window else 1)
    assert watch.largest < tokens * tokens // 8


def test_a_windows_blocks_save_one_mask(native_device):
    tokens, masks = 4 * WINDOW_BLOCK, set()

    def note(tensor):
        if tensor.shape[-2] == WINDOW_BLOCK and tensor.isneginf().any():
            masks.add(tensor.untyped_storage().data_ptr())
        return tensor

    tensors, lengths = accuracy.leaves(inputs(tokens, native_device)), Documents([tokens], native_device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: note(x) if x.dim() > 1 else x, lambda x: x):
        output = attend(*tensors, lengths, lengths, Visibility(True, 100), None)
    assert output.requires_grad and len(masks) == 1


def test_new_lengths_compile_nothing(kernels):
    device, (dtype, _) = kernels
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    function = partial(ops.varlen_attention, window=4, scale=0.3)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for index, lengths in enumerate(([5, 6, 1, 1], [1, 0, 12, 0], [9, 30])):
        args = *inputs(sum(lengths), device, dtype, dims=(16, 8)), bounds(lengths, device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual, expected = (accuracy.run(f, args)[0] for f in (compiled, function))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert "polykernel.varlen_attention" in counter.graphs[-1].code


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_export_takes_other_lengths(native_device):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, cu_seqlens):
            return ops.varlen_attention(q, k, v, cu_seqlens, window=3)

    args, dynamic = (*inputs(9, native_device), bounds([4, 5], native_device)), {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Attention(), args, dynamic_shapes=[dynamic] * 4)
    assert "polykernel.varlen_attention" in exported.graph_module.code
    cu_seqlens = bounds([1, 0, 8, 6], native_device)
    tensors = inputs(15, native_device)
    for module in (exported.module(), exported.run_decompositions().module()):
        assert_like_dense(lambda *x, module=module: module(*x, cu_seqlens), tensors, cu_seqlens, window=3)


def test_opcheck_of_both_passes(kernels):
    device, (dtype, _) = kernels
    tensors, cu_seqlens = map(LAYOUTS[1], inputs(9, device, dtype, dims=(16, 8))), bounds([4, 5], device)
    args, options = (*tensors, cu_seqlens), (False, 3, None)
    torch.library.opcheck(torch.ops.polykernel.varlen_attention.default, (*accuracy.leaves(args), *options))
    output, logsumexp = torch.ops.polykernel.varlen_attention(*args, *options)
    args = output.cos(), *args, output, logsumexp, *options, True, False, True
    torch.library.opcheck(torch.ops.polykernel.varlen_attention_backward.default, args)


def test_autocast_casts_as_for_sdpa(kernels):
    device, _ = kernels
    (q, k, v), cu_seqlens = inputs(9, device), bounds([4, 5], device)
    lengths, sees = Documents([4, 5], device), Visibility(True, 3)
    for function in (
        partial(ops.varlen_attention, cu_seqlens=cu_seqlens, window=3),
        partial(attend, queries=lengths, keys=lengths, sees=sees, scale=None),
    ):
        expected = function(q.bfloat16(), k.half().bfloat16(), v.bfloat16())
        with torch.autocast(device.type, torch.bfloat16):
            torch.testing.assert_close(function(q, k.half(), v.bfloat16()), expected, rtol=0, atol=0)
    with torch.autocast(device.type, torch.bfloat16), pytest.raises(TypeError, match="k must have q's dtype"):
        ops.varlen_attention(q, k.double(), v, cu_seqlens)


def test_backward_under_a_checkpoint_or_autocast(kernels):
    device, (dtype, _) = kernels
    tensors, function = inputs(9, device, dtype), partial(ops.varlen_attention, cu_seqlens=bounds([4, 5]))
    actual, upstream = accuracy.run(partial(checkpoint, function, use_reentrant=False), tensors)
    output = function(*(leaves := accuracy.leaves(tensors)))
    with torch.autocast(device.type, torch.bfloat16):
        gradients = torch.autograd.grad(output, leaves, upstream)
    torch.testing.assert_close(actual, [output, *gradients], rtol=0, atol=0)


def test_changing_the_result_or_the_bounds_before_backward_is_an_error(native_device):
    for changed in (0, 1):
        cu_seqlens = bounds([4, 5], native_device)
        output = ops.varlen_attention(*accuracy.leaves(inputs(9, native_device)), cu_seqlens)
        (output, cu_seqlens)[changed].mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def test_vmap_over_the_bounds(native_device):
    tensors, each = inputs(9, native_device), [bounds(x, native_device) for x in ([4, 5], [8, 1])]
    function = partial(ops.varlen_attention, *tensors)
    torch.testing.assert_close(torch.vmap(function)(torch.stack(each)), torch.stack([*map(function, each)]))


def test_flops_are_the_references(native_device):
    def flops():
        with FlopCounterMode(display=False) as counter:
            accuracy.run(ops.varlen_attention, (*inputs(9, native_device, dims=(16, 8)), bounds([4, 5])))
        return counter.get_total_flops()

    with polykernel.use_backend("reference"):
        expected = flops()
    assert flops() == expected == 3 * 2 * 4 * (16 + 8) * (16 + 25)


def test_options_may_be_scalars_of_numpy_or_torch(native_device):
    args = *inputs(9, native_device), bounds([4, 5])
    found = ops.varlen_attention(*args, causal=numpy.False_, window=numpy.int64(2), scale=torch.tensor(2))
    assert torch.equal(found, ops.varlen_attention(*args, causal=False, window=2, scale=2.0))


Q, K, V = inputs(6, "cpu")
GOOD = {"q": Q, "k": K, "v": V, "cu_seqlens": bounds([2, 4])}
BAD_BOUNDS = [
    ([1, 2, 6], "cu_seqlens must start at 0; got 1"),
    ([0, 2, 5], "cu_seqlens must end at the number of tokens, 6; got 5"),
    ([0, 7, 6], "cu_seqlens must never decrease; got 6 after 7"),
    ([0, 2, 2**32 + 6], "cu_seqlens must end at"),
]
BAD = [
    ({"q": [1.0]}, TypeError, "q must be a tensor"),
    ({"q": Q[None]}, ValueError, r"q must be \[tokens, heads, dim\]"),
    ({"k": K.long()}, TypeError, "k must have a floating-point dtype"),
    ({"v": V.half()}, TypeError, "v must have q's dtype"),
    ({"k": K.to("meta")}, ValueError, "k is on meta"),
    ({"k": K[:5]}, ValueError, r"k must have shape \(6, 2, 16\), with q's tokens"),
    ({"k": K[..., :8]}, ValueError, "k must have shape .* and dim"),
    ({"v": V[:, :1]}, ValueError, "v must have shape"),
    ({"q": Q[:, :3]}, ValueError, "k must have a number of heads that divides q's 3"),
    ({"k": K[:, :0], "v": V[:, :0]}, ValueError, "k must have a number of heads .* got 0"),
    ({"cu_seqlens": [0, 6]}, TypeError, "cu_seqlens must be a tensor"),
    ({"cu_seqlens": bounds([6]).short()}, TypeError, "cu_seqlens must have dtype torch.int32 or torch.int64"),
    ({"cu_seqlens": bounds([6])[None]}, ValueError, r"cu_seqlens must be \[documents \+ 1\]"),
    ({"cu_seqlens": bounds([])}, ValueError, r"cu_seqlens must be .* got shape \(1,\)"),
    ({"cu_seqlens": bounds([6], "meta")}, ValueError, "cu_seqlens must be on q's device"),
    ({"causal": 1}, TypeError, "causal must be a bool"),
    ({"window": 2.0}, TypeError, "window must be an int"),
    ({"window": 0}, ValueError, "window must be a number no less than 1"),
    ({"scale": "1"}, TypeError, "scale must be a number"),
    ({"scale": 0.0}, ValueError, "scale must be positive"),
    ({"q": Q[:0], "k": K[:0], "v": V[:0]}, ValueError, "cu_seqlens must end at the number of tokens, 0"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_argument(changes, error, message):
    with pytest.raises(error, match=message):
        ops.varlen_attention(**GOOD | changes)


@pytest.mark.parametrize(("values", "message"), BAD_BOUNDS)
def test_bad_bounds(kernels, values, message):
    device, (dtype, _) = kernels
    tensors = inputs(6, device, dtype)
    ops.varlen_attention(*tensors, torch.tensor([0, 2, 6]))  # The layout is now cached.
    with pytest.raises(ValueError, match=message):
        ops.varlen_attention(*tensors, torch.tensor(values))
    with pytest.raises(RuntimeError, match="cu_seqlens must start at 0, never decrease"):
        assert_valid(torch.tensor(values), 6)


@pytest.mark.parametrize(
    ("lengths", "window", "is_flash"),
    [([5, 9], None, True), ([128, 128], None, False), ([128, 128], 9, True), ([1] * 2**16, None, False)],
    ids=["ragged", "round", "windowed", "too many"],
)
def test_which_calls_a_gpu_gives_to_flash(monkeypatch, lengths, window, is_flash):
    monkeypatch.setattr(flash, "serves", lambda *_: True)
    monkeypatch.setattr(flash, "attend", lambda *_: [flash])
    monkeypatch.setattr(documents, "by_document", lambda *_: sdpa)
    monkeypatch.setattr(torch.version, "hip", None)
    with FakeTensorMode():
        x = torch.empty(sum(lengths), 2, 8, dtype=torch.bfloat16, device="cuda")
        each, cu_seqlens = Documents(lengths, torch.device("cpu")), bounds(lengths)
        assert attend(x, x, x, each, each, Visibility(True, window), None) is (flash if is_flash else sdpa)
        assert operators.kernels_for(x, x, cu_seqlens) is (flash if len(lengths) == 2 else sdpa)


def test_flash_reads_no_value_on_the_device():
    """Meta tensors have none, and torch's own shape functions stand for the kernels."""
    q, k, v = inputs(9, "meta", torch.bfloat16, dims=(20, 6))
    rest = bounds([4, 5], "meta", torch.int64), Visibility(True, 3), 0.5
    with Watch() as watch:
        output, logsumexp = flash.forward(q, k, v, *rest)
        gradients = flash.backward(output, q, k, v, output, logsumexp, *rest)
    assert [x.shape for x in (output, *gradients)] == [(9, heads, 24) for heads in (4, 4, 2, 2)]
    assert watch.calls["_assert_async"] == 1


@pytest.mark.parametrize("fault", ["none", "no window", "refusal", "memory"])
def test_a_flash_kernel_is_tried_before_it_is_used(monkeypatch, fault):
    def faulty(*args, **options):
        if fault in ("refusal", "memory"):
            raise (RuntimeError if fault == "refusal" else torch.OutOfMemoryError)(fault)
        return sound(*args, **options | ({"window_size_left": None} if fault == "no window" else {}))

    with flash_on_the_cpu(monkeypatch):
        sound, serves = aten.flash_forward, partial(flash.serves, torch.device("cpu"), torch.bfloat16, 16)
        monkeypatch.setattr(aten, "flash_forward", faulty)
        if fault == "memory":
            with pytest.raises(torch.OutOfMemoryError):
                serves()
            monkeypatch.setattr(aten, "flash_forward", sound)
        assert serves() == (fault in ("none", "memory"))


@pytest.mark.parametrize("context", ["inference", "checkpoint", "func.grad", "autocast"])
def test_the_trial_is_unmoved_by_its_surroundings(monkeypatch, context):
    def step(x):
        answers.append(flash.serves(torch.device("cpu"), torch.float16, 16))
        return x.sin().sum()

    answers, x = [], torch.ones(2, requires_grad=True)
    with flash_on_the_cpu(monkeypatch):
        {
            "inference": torch.inference_mode()(step),
            "checkpoint": lambda x: checkpoint(step, x, use_reentrant=False).backward(),
            "func.grad": torch.func.grad(step),
            "autocast": torch.autocast("cpu")(step),
        }[context](x)
    assert set(answers) == {True}


def test_a_cuda_graph_follows_new_bounds(gpu):
    tensors, cu_seqlens = inputs(60, gpu, torch.bfloat16), bounds([10, 20, 30], gpu)
    if gpu.type != "cuda" or operators.kernels_for(tensors[0], tensors[2], cu_seqlens) is not flash:
        pytest.skip("needs torch's flash kernel")
    step = partial(accuracy.run, ops.varlen_attention, (*tensors, cu_seqlens), {"window": 7})
    _, upstream = step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured, _ = step(upstream=upstream)
    cu_seqlens.copy_(bounds([59, 0, 1]))
    graph.replay()
    torch.testing.assert_close(captured, step(upstream=upstream)[0])
