"""The recurrences in plain PyTorch: one token's step, which is the definition, and the same in chunks."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._context import autocast_dtype
from .._documents import documents_in, slots_in

CHUNK, EPS = 64, 1e-6
LEAST_G = -128.0  # Its exponential is zero in fp32, and a sum of such is still finite.


class Inputs(NamedTuple):
    """In the delta rule's terms. `skip` adds a multiple of `v` to the output."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    skip: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    """Without a delta, a token writes `beta * v` whatever the state holds."""

    has_delta: bool
    normalizes: bool
    scale: float


SSD = Options(False, False, 1.0)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    options = Options(True, bool(normalize_qk), max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    dtype = operands_dtype(q, k, v)
    return scan(
        Inputs(q.to(dtype), k.to(dtype), v.to(dtype), g, beta, None, initial_state, cu_seqlens), options
    )


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    dt, dtype = time_steps(dt, dt_bias, dt_softplus, dt_limit), operands_dtype(x, B, C)
    state = None if initial_state is None else initial_state.mT
    output, state = scan(Inputs(C.to(dtype), B.to(dtype), x.to(dtype), dt * A, dt, D, state, cu_seqlens), SSD)
    return output, state.mT


def time_steps(dt: Tensor, bias: Tensor | None, softplus: bool, limit: tuple[float, float]) -> Tensor:
    dt = dt.to(wide_dtype(dt)) if bias is None else dt.to(wide_dtype(dt)) + bias
    dt = functional.softplus(dt) if softplus else dt
    return dt if softplus and tuple(limit) == (0, math.inf) else dt.clamp(*limit)


def operands_dtype(*tensors: Tensor) -> torch.dtype:
    dtype = reduce(torch.promote_types, (each.dtype for each in tensors))
    return dtype if dtype == torch.float64 else autocast_dtype(tensors[0]) or dtype


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    skip: Tensor | None,
    state: Tensor,
    options: Options,
) -> Tensor:
    output, following = advance(q, k, v, g, beta, skip, state, options)
    state.copy_(following)
    return output.to(v.dtype)


def advance(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    skip: Tensor | None,
    state: Tensor,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """One token's output and the state after it, unrounded."""
    q, k, v, g, beta, state = (each.to(wide_dtype(v)) for each in (q, k, v, g, beta, state))
    q, k = (
        _prepared(each, options).repeat_interleave(v.shape[1] // q.shape[1], 1)[..., None] for each in (q, k)
    )
    state = state * g.exp()[..., None, None]
    written = (v - (k * state).sum(2) if options.has_delta else v) * beta[..., None]
    state = state + k * written[:, :, None]
    output = (q * state).sum(2) * options.scale
    return output if skip is None else output + skip[:, None] * v, state


def _prepared(x: Tensor, options: Options) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt() if options.normalizes else x


class _Chunks:
    """Tokens as `[rows, heads, slots, CHUNK, ...]`, with zeros after each document."""

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None) -> None:
        self.length, self.is_packed = x.shape[1], cu_seqlens is not None
        self.count = max(slots_in(x[:1], cu_seqlens, CHUNK), 1)
        if cu_seqlens is not None:
            bounds, places = cu_seqlens.long(), torch.arange(self.count, device=x.device)
            self.firsts = bounds // CHUNK + torch.arange(len(bounds), device=x.device)
            self.owners = (places[:, None] >= self.firsts[1:-1]).sum(1)
            self.is_first = self.firsts[self.owners] == places
            tokens = torch.arange(self.length, device=x.device)
            documents = torch.searchsorted(bounds[1:-1].contiguous(), tokens, right=True)
            self._places = tokens + (self.firsts * CHUNK - bounds)[documents]

    def split(self, x: Tensor) -> Tensor:
        if self.is_packed:
            x = x.new_zeros(1, self.count * CHUNK, *x.shape[2:]).index_copy(1, self._places, x)
        elif missing := self.count * CHUNK - self.length:
            x = torch.cat((x, x.new_zeros(len(x), missing, *x.shape[2:])), 1)
        return torch.unflatten(x.transpose(1, 2).contiguous(), 2, (self.count, CHUNK))

    def joined(self, x: Tensor) -> Tensor:
        """From `[rows, slots, CHUNK, ...]`."""
        x = x.flatten(1, 2)
        return x.index_select(1, self._places) if self.is_packed else x[:, : self.length]


def scan(of: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """A product's operands are rounded to the inputs' dtype, as a matrix product in that dtype has them."""
    dtype, wide, (rows, _, heads, value_dim) = of.v.dtype, wide_dtype(of.v), of.v.shape
    chunks, state_shape = _Chunks(of.v, of.cu_seqlens), (heads, of.k.shape[3], value_dim)

    def product(left: Tensor, right: Tensor) -> Tensor:
        return (left.to(dtype).to(wide) @ right.to(dtype).to(wide)).to(dtype).to(wide)

    with without_autocast(of.v):
        q, k = (chunks.split(_prepared(each.to(wide), options)) for each in (of.q, of.k))
        scores, overlaps = product(q, k.mT), product(k, k.mT) if options.has_delta else k
        if (group := heads // q.shape[1]) > 1:
            q, k, scores, overlaps = (each.repeat_interleave(group, 1) for each in (q, k, scores, overlaps))
        v, g, beta = (chunks.split(each.to(wide)) for each in (of.v, of.g.clamp(min=LEAST_G), of.beta))
        # Differences of running sums would lose the small gates after a large one.
        decays = g[..., None].expand(*g.shape, CHUNK).tril(-1).cumsum(-2).exp().tril()
        before, after = g.cumsum(-1).exp()[..., None], decays[..., -1, :, None]
        mixing, inverses = scores * decays * options.scale, decays
        if options.has_delta:
            identity = torch.eye(CHUNK, dtype=wide, device=v.device)
            system = overlaps * decays * beta[..., None]
            inverses = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        documents = documents_in(of.v, of.cu_seqlens)
        initial = (
            v.new_zeros(documents, *state_shape) if of.initial_state is None else of.initial_state.to(wide)
        )
        state, states, outputs = initial[:rows], [], []
        parts = (each.unbind(2) for each in (q, k, v, beta[..., None], before, after, mixing, inverses))
        for slot, (q, k, v, beta, before, after, mixing, inverse) in enumerate(zip(*parts, strict=True)):
            if chunks.is_packed:
                state = initial.index_select(0, chunks.owners[slot, None]).where(chunks.is_first[slot], state)
            written = (
                product(inverse, beta * (v - before * product(k, state))) if options.has_delta else beta * v
            )
            outputs.append(
                (before * options.scale * product(q, state) + product(mixing, written)).transpose(1, 2)
            )
            state = before[:, :, -1:] * state + product(k.mT, after * written)
            states += [state] * chunks.is_packed
        output = chunks.joined(torch.stack(outputs, 1))
        output = output if of.skip is None else output + of.skip.to(wide)[:, None] * of.v
        final = torch.cat(states).index_select(0, chunks.firsts[1:] - 1) if chunks.is_packed else state
    dense = torch.contiguous_format  # Neither may be a view, which autograd would not let a caller change.
    return output.to(dtype, memory_format=dense, copy=True), final.clone(memory_format=dense)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocast_dtype(x) else nullcontext()
