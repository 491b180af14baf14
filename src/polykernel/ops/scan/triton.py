"""Chunks are prepared side by side. Then one program walks through each document, for a part of each head."""

from typing import Any

import torch

from ...hardware import Tile, describe, plan_grid, plan_recurrence
from ...hardware.planner import SMALLEST_SIDE
from ...hardware.tiling import ceil_power_of_two
from ...runtime.plan import Buffer, Plan
from ...runtime.triton_launch import launch
from .._documents import documents_in, slots_in
from .._plans import planned
from . import triton_backward, triton_forward, triton_step, triton_walk
from .layout import by_token
from .reference import Options
from .triton_chunks import FACTORS

Pointers = tuple[Buffer | None, ...]
_ELEMENTS = 2048  # In one program of a kernel without products.


class _Launcher:
    def __init__(self, plan: Plan, of: Any, options: Options) -> None:
        self.plan, self.chip, self.options = plan, describe(plan.device), options
        q, k, v = (by_token(plan, each) for each in of[:3])
        rest = {name: x and plan.contiguous(x) for name, x in zip(of._fields[3:], of[3:], strict=True)}
        self.of = of = of._replace(q=q.buffer, k=k.buffer, v=v.buffer, **rest)
        (self.heads, self.value_dim), (key_heads, self.dim) = of.v.shape[2:], of.k.shape[2:]
        tiles = plan_recurrence(self.chip, self.dim, self.value_dim, of.v.dtype.itemsize)
        assert tiles is not None
        self.tiles, self.documents = tiles, documents_in(of.v, of.cu_seqlens)
        self.slots = slots_in(of.v, of.cu_seqlens, tiles.chunk)
        self._constants = {
            "HEADS": self.heads,
            "GROUP": self.heads // key_heads,
            "DIM": self.dim,
            "VALUE_DIM": self.value_dim,
            "Q_STRIDE": q.stride,
            "K_STRIDE": k.stride,
            "V_STRIDE": v.stride,
            "DIMS": _side(self.dim),
            "PART": tiles.values,
            "CHUNK": tiles.chunk,
            "DELTA": options.has_delta,
            "NORMALIZES": options.normalizes,
            "STAGES": tiles.stages,
            "KEYS": min(tiles.keys, _side(self.dim)),
        }
        self.factors = self.by_chunk(FACTORS.value, tiles.chunk, dtype=torch.float32)
        self.mixing = self.by_chunk(tiles.chunk, tiles.chunk)
        self.inverses = self.by_chunk(tiles.chunk, tiles.chunk) if options.has_delta else None
        self.prepared = self.factors, self.mixing, self.inverses
        given = of.q, of.k, of.g, of.beta
        self.for_chunks(triton_forward.prepare_chunks, *given, *self.prepared, registers=tiles.registers)

    def by_chunk(self, *shape: int, dtype: torch.dtype | None = None) -> Buffer:
        return self.plan.empty((self.slots, self.heads, *shape), dtype or self.of.v.dtype)

    def states(self) -> Buffer:
        return self.plan.empty((self.documents, self.heads, self.dim, self.value_dim), torch.float32)

    def for_chunks(self, kernel: Any, *pointers: Buffer | None, **changes: Any) -> None:
        self._launch(kernel, self.slots * self.heads, pointers, self.documents, self.options.scale, **changes)

    def walk(self, forward: Pointers, back: Pointers = (None,) * 5) -> None:
        tiles = self.documents * self.heads * -(-self.value_dim // self.tiles.values) * (2 if back[0] else 1)
        pointers = self.of.q, self.of.k, *self.prepared, self.of.v, *forward, *back
        self._launch(triton_walk.walk_documents, tiles, pointers)

    def _launch(self, kernel: Any, tiles: int, pointers: Pointers, *scalars: float, **changes: Any) -> None:
        rows, cols = self.tiles.chunk, _side(self.dim)
        held = (rows + self.tiles.values) * cols * self.of.v.dtype.itemsize
        launch(
            self.plan,
            kernel,
            grid=plan_grid(self.chip, tiles),
            tile=Tile(rows, cols, self.tiles.warps, held, "a chunk of one head"),
            pointers=[*pointers, self.of.cu_seqlens],
            scalars=[tiles, self.of.v.shape[1], *scalars],
            stages=self.tiles.stages,
            reads_rows=False,
            **{name: x for name, x in self._constants.items() if name in kernel.arg_names} | changes,
        )


@planned
def forward(plan: Plan, of: Any, options: Options) -> tuple[Buffer, Buffer]:
    launcher = _Launcher(plan, of, options)
    of, result, final = launcher.of, plan.empty(of.v.shape, of.v.dtype), launcher.states()
    launcher.walk((of.skip, of.initial_state, result, final, None))
    return result, final


def backward(of: Any, *others: Any) -> list[Any]:
    """In the order of the inputs. That of `skip` is by chunk."""
    found = iter(_backward(of, *others))
    return [None if x is None else next(found) for x in of[:-1]]


@planned
def _backward(plan: Plan, of: Any, grad: Buffer, final_grad: Buffer | None, options: Options) -> list[Buffer]:
    launcher, grad, final_grad = (
        _Launcher(plan, of, options),
        plan.contiguous(grad),
        final_grad and plan.contiguous(final_grad),
    )
    of, dtype, tiles = launcher.of, of.v.dtype, launcher.tiles
    states, d_states = (launcher.by_chunk(launcher.value_dim, launcher.dim) for _ in range(2))
    written, d_errors, d_v = (plan.empty(of.v.shape, dtype) for _ in range(3))
    d_q, d_k = (plan.empty((*of.v.shape[:3], launcher.dim), dtype) for _ in range(2))
    d_g, d_beta = (plan.empty(each.shape, each.dtype) for each in (of.g, of.beta))
    d_skip, d_initial = (
        of.skip and launcher.by_chunk(dtype=torch.float32),
        of.initial_state and launcher.states(),
    )
    launcher.walk(
        (None, of.initial_state, written, None, states), (grad, final_grad, d_errors, d_initial, d_states)
    )
    d_scores, d_overlaps = (each and launcher.by_chunk(*each.shape[2:]) for each in launcher.prepared[1:])
    within = d_scores, d_overlaps, launcher.by_chunk(2, tiles.chunk, dtype=torch.float32)
    given: tuple[Any, ...] = of.k, of.v, of.g, of.skip, *launcher.prepared[:2], written, grad, d_errors
    launcher.for_chunks(triton_backward.value_gradients, *given, d_v, d_skip, *within)
    whole = {"PART": _side(launcher.value_dim), "STAGES": 2} if tiles.holds_values else {"STAGES": 1}
    given = of.q, of.k, launcher.factors, states, written, grad, d_states, d_errors, *within
    launcher.for_chunks(triton_backward.key_gradients, *given, d_q, d_k, d_g, d_beta, **whole)
    if options.normalizes or d_q.shape != of.q.shape:
        d_q, d_k = (_joined(plan, *each, options) for each in ((of.q, d_q), (of.k, d_k)))
    return [*filter(None, (d_q, d_k, d_v, d_g, d_beta, d_skip, d_initial))]


def _joined(plan: Plan, x: Buffer, parts: Buffer, options: Options) -> Buffer:
    chip, (rows, length, heads, dim), result = describe(plan.device), x.shape, plan.empty(x.shape, x.dtype)
    tile = Tile(
        max(_ELEMENTS // _side(dim), 1), _side(dim), min(4, chip.max_warps), 8 * _ELEMENTS, "whole heads"
    )
    launch(
        plan,
        triton_backward.join_heads,
        grid=plan_grid(chip, tiles := -(-rows * length // tile.rows) * heads),
        tile=tile,
        pointers=[x, parts, result],
        scalars=[tiles, rows * length],
        reads_rows=False,
        HEADS=heads,
        GROUP=parts.shape[2] // heads,
        DIM=dim,
        STRIDE=by_token(plan, x).stride,
        NORMALIZES=options.normalizes,
    )
    return result


def step(plan: Plan, result: Buffer, *args: Any) -> None:
    *inputs, state, options = args
    chip, (rows, heads, value_dim), (_, key_heads, dim) = describe(plan.device), result.shape, args[0].shape
    vectors, dims = [by_token(plan, each, 1) for each in inputs[:3]], ceil_power_of_two(dim)
    cols = min(max(_ELEMENTS // dims, 8), ceil_power_of_two(value_dim))
    launch(
        plan,
        triton_step.scan_step,
        grid=plan_grid(chip, tiles := rows * heads * -(-value_dim // cols)),
        tile=Tile(dims, cols, min(4, chip.max_warps), 4 * dims * cols, "a part of one head's state"),
        pointers=[
            *(each.buffer for each in vectors),
            *(x and plan.contiguous(x) for x in inputs[3:]),
            state,
            result,
        ],
        scalars=[tiles, options.scale],
        reads_rows=False,
        **dict[str, Any]({f"{name}_STRIDE": each.stride for name, each in zip("QKV", vectors, strict=True)}),
        **dict[str, Any](
            zip(("ROW_STRIDE", "HEAD_STRIDE", "KEY_STRIDE", "VALUE_STRIDE"), state.strides, strict=True)
        ),
        HEADS=heads,
        GROUP=heads // key_heads,
        DIM=dim,
        VALUE_DIM=value_dim,
        DELTA=options.has_delta,
        NORMALIZES=options.normalizes,
    )


def _side(size: int) -> int:
    return max(ceil_power_of_two(size), SMALLEST_SIDE)
