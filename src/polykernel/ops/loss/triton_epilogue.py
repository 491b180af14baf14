"""Plans for the kernels that `epilogue` describes."""

from functools import partial
from typing import Any

from ...hardware import describe, plan_gemm, plan_grid, plan_rows
from ...runtime.plan import VECTOR_BYTES, Blocks, Buffer, Plan
from ...runtime.triton_launch import launch
from .._plans import planned
from . import triton_epilogue_kernels as kernels
from .layout import Formula, Tokens

_plan_row = partial(plan_rows, max_rows=1, row_stride=0, live_copies=4, thread_elements=16)


@planned
def forward(
    plan: Plan,
    inputs: Buffer,
    weight: Buffer,
    exponentials: Buffer,
    scaled: Buffer | None,
    tokens: Tokens[Buffer],
    class_weight: Buffer | None,
    sums: Buffer,
    terms: Buffer,
    firsts: Buffer | None,
    limit: Buffer,
    first_token: int,
    formula: Formula,
) -> None:
    """Fill in a chunk's `exponentials`, losses and `scaled` inputs, which may be `inputs` itself."""
    target, losses, d_losses = plan.unit_stride(tokens.target), tokens.losses, tokens.d_losses
    ignore_index, _, scale, _ = formula
    chip, (rows, hidden), classes = describe(plan.device), inputs.shape, weight.shape[0]
    if (tile := chip.gemm_tile) is None:
        raise ValueError(f"there is no GEMM tile for {chip.name}")
    _launch_rows(
        plan,
        kernels.target_logits,
        rows,
        [inputs, weight],
        [target, terms, firsts],
        [first_token, ignore_index],
        CLASSES=classes,
    )
    for retry in (0, 1):
        launch(
            plan,
            kernels.exponential_gemm,
            grid=chip.cores,
            tile=plan_gemm(tile),
            stages=tile.stages,
            blocks=[
                Blocks(inputs, (tile.rows, tile.depth)),
                Blocks(weight, (tile.cols, tile.depth)),
                Blocks(exponentials, (tile.rows, tile.cols // 2)),
            ],
            pointers=[sums, terms, limit],
            scalars=[rows, first_token, retry, scale],
            flush_subnormals=True,
            HIDDEN=hidden,
            CLASSES=classes,
            DEPTH=tile.depth,
            PROGRAMS=chip.cores,
        )
    _launch_rows(
        plan,
        kernels.normalise,
        rows,
        [inputs, scaled, exponentials],
        [target, class_weight and plan.unit_stride(class_weight), sums, terms, firsts, losses, d_losses],
        [d_losses.strides[0] if d_losses and d_losses.shape else 0, first_token, ignore_index, scale],
        reads_rows=scaled is not None,
        CLASSES=classes,
        TILE=tile.cols,
    )


@planned
def finish(
    plan: Plan,
    gradient: Buffer,
    source: Buffer,
    kept: Buffer | None,
    target: Buffer,
    terms: Buffer,
    of_weight: bool,
) -> None:
    """Turn `exponentials @ weight`, or the sum of all `exponentials.T @ scaled`, into the gradient."""
    vectors = [kept and plan.unit_stride(kept), plan.unit_stride(target), terms]
    _launch_rows(plan, kernels.finish, target.shape[0], [gradient, source], vectors, [], OF_WEIGHT=of_weight)


def _launch_rows(
    plan: Plan,
    kernel: Any,
    rows: int,
    matrices: list[Any],
    vectors: list[Buffer | None],
    scalars: list[int | float],
    **constants: Any,
) -> None:
    """A kernel that takes a token at a time. The first matrix is as wide as the hidden size."""
    chip, hidden, itemsize = describe(plan.device), matrices[0].shape[1], matrices[0].dtype.itemsize
    tile = _plan_row(chip, width=hidden, element_bytes=itemsize)
    vector = VECTOR_BYTES // itemsize
    launch(
        plan,
        kernel,
        grid=plan_grid(chip, rows),
        tile=tile,
        pointers=[*matrices, *vectors],
        scalars=[*(matrix.strides[0] // vector if matrix else 0 for matrix in matrices), rows, *scalars],
        asserts=kernel is kernels.target_logits,
        HIDDEN=hidden,
        VECTOR=vector,
        **constants,
    )
