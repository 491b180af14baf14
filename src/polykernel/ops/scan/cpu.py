"""The recurrences on the C++ kernel, whose arguments kernels.h describes."""

from collections.abc import Sequence
from typing import Any

import torch

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Buffer, Plan
from .._documents import documents_in, has_64_bits, slots_in
from .._plans import mapped, planned
from .layout import by_token
from .reference import Options

CHUNK, PADDING, MOST_WORKERS = 32, 32, 256


@planned
def forward(plan: Plan, of: Any, options: Options) -> tuple[Buffer, Buffer]:
    result, final = plan.empty(of.v.shape, of.v.dtype), _states(plan, of, documents_in(of.v, of.cu_seqlens))
    _call(plan, of, options, None, final, [result, *[None] * 7])
    return result, final


def backward(of: Any, *others: Any) -> list[Any]:
    """In the order of the inputs. That of `skip` is by document."""
    found = iter(_backward(of, *others))
    d_v, d_q, d_k = next(found), next(found), next(found)
    if d_q.shape != of.q.shape:
        d_q, d_k = (each.unflatten(2, (of.q.shape[2], -1)).sum(3) for each in (d_q, d_k))
    return [d_q, d_k, d_v, *(None if x is None else next(found) for x in of[3:-1])]


@planned
def _backward(plan: Plan, of: Any, grad: Buffer, final_grad: Buffer | None, options: Options) -> list[Buffer]:
    documents, by_head = documents_in(of.v, of.cu_seqlens), of.v.shape[:3]
    shapes = *[(*by_head, of.k.shape[3])] * 2, by_head, by_head, of.skip and (documents, by_head[2])
    found: list[Any] = [
        plan.empty(of.v.shape, of.v.dtype),
        *(x and plan.empty(x, torch.float32) for x in shapes),
    ]
    found.append(of.initial_state and _states(plan, of, documents))
    grad, final_grad = mapped(plan.contiguous, Buffer, (grad, final_grad))
    _call(
        plan, of, options, grad, final_grad, [*found, _states(plan, of, slots_in(of.v, of.cu_seqlens, CHUNK))]
    )
    return [*filter(None, found)]


def _states(plan: Plan, of: Any, count: int) -> Buffer:
    return plan.empty((count, of.v.shape[2], of.k.shape[3], of.v.shape[3]), torch.float32)


def _call(
    plan: Plan, of: Any, options: Options, grad: Buffer | None, final: Buffer | None, outputs: Sequence[Any]
) -> None:
    rows, others = [by_token(plan, each) for each in of[:3]], mapped(plan.contiguous, Buffer, (*of[3:],))
    (_, length, heads, value_dim), (key_heads, dim) = of.v.shape, of.k.shape[2:]
    workers = min((documents := documents_in(of.v, of.cu_seqlens)) * heads, MOST_WORKERS)
    keys, values = (-(-each // PADDING) * PADDING for each in (dim, value_dim))
    size = CHUNK * (5 * keys + 7 * values + 5 * CHUNK) + 3 * keys * values  # Of the tiles in class Head.
    buffers = *(each.buffer for each in rows), *others, grad, final, *outputs
    sizes = (
        documents,
        length,
        heads,
        heads // key_heads,
        dim,
        value_dim,
        *(x.stride for x in rows),
        workers,
        size,
    )
    dtypes = ((each or of.v).dtype for each in (*of[:-1], grad, final))
    scalars = *sizes, *dtypes, has_64_bits(of.cu_seqlens), *options
    call_kernel(plan, "linear_attention", [*buffers, plan.empty((workers, size), torch.float32)], scalars)
