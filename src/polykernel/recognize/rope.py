"""Matching a function of one or two tensors and two tables to rotary position embedding.

The function may only move, negate, add and multiply its tensors. It is then a polynomial, and two polynomials
that agree on random inputs are the same: there are no rare inputs on which they could differ.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..ops.rope import reference
from . import numbers
from .conditions import DTYPE_PAIRS, FP32, SampleError, errors_as_refusals
from .formulas import Refusal, Rope
from .polynomials import polynomial_result
from .probe import Dtypes
from .rotation import rotate, standard_table, unpacked

# The dimensions of q, unsqueeze_dim, and the dimensions of the tables: the operator's own, and others.
_LAYOUTS, _OTHER_LAYOUTS = ((4, 1, 3), (4, 2, 3), (3, 1, 2)), ((4, 1, 2), (4, 2, 2), (4, 1, 4), (4, 2, 4))
# The batch, the tables' batch, the length, the rotated elements, and the heads of q and of k.
_SIZES = ((5, 5, 7, 12, (6, 9)), (2, 1, 1, 10, (3, 3)))
_PASSED = 6  # The elements of each head beyond the tables, in the samples of a partial rotation.
_TABLES = ("elements", "first half", "pairs", "alternating")
_BOTH = (False, True)
_PAIRINGS = ((False, False), (True, False), (False, True))  # Of `interleaved` and `separates`.

Layout = tuple[int, int, int]


def match_rope(function: Callable[..., Any], rotated: int) -> Rope:
    """`function` takes `rotated` tensors and the two tables, or one tensor more and both tables in one."""
    forms = [Rope(rotated=rotated)]
    forms += (Rope(rotated=rotated + 1, packing=packing) for packing in ("pair", "complex"))
    reasons = []
    for form in (form for form in forms if form.rotated in (1, 2)):
        try:
            return _match(function, form)
        except Refusal as refusal:
            reasons.append(str(refusal))
    raise Refusal(reasons[0])


def _match(function: Callable[..., Any], form: Rope) -> Rope:
    # A function that takes the operator's own arguments is called with those, so the search can end there.
    for candidates in (_LAYOUTS, _OTHER_LAYOUTS) if form.packing == "apart" else [_LAYOUTS + _OTHER_LAYOUTS]:
        rope = next(_guesses(function, form, candidates), None)
        if rope and (layouts := [layout for layout in candidates if _agrees(function, rope, layout, FP32)]):
            return _confirmed(function, rope, layouts)
    raise Refusal("it is not one of the known rotary layouts")


def _confirmed(function: Callable[..., Any], rope: Rope, layouts: Sequence[Layout]) -> Rope:
    """`rope`, with all the calls for which it holds."""
    agrees = partial(_agrees, function)
    narrow = (torch.bfloat16, torch.float32)
    if not agrees(rope, layouts[0], narrow):
        rope = replace(rope, keeps_dtype=agrees(replace(rope, keeps_dtype=True), layouts[0], narrow))
    dtypes = tuple(p for p in DTYPE_PAIRS if p == FP32 or all(agrees(rope, layout, p) for layout in layouts))
    rope = replace(rope, layouts=tuple(layout[:2] for layout in layouts if layout in _LAYOUTS))
    rope = replace(rope, table_forms=tuple(layout[1:] for layout in layouts if layout not in _LAYOUTS))
    rope = replace(rope, dtypes=dtypes, contiguous=_concatenates(function, rope, layouts[0]))
    for wider in (replace(rope, partial=True), replace(rope, partial=True, trailing=True)):
        if all(agrees(wider, layout, pair, _PASSED) for layout in layouts for pair in dtypes):
            return wider
    return rope


def _guesses(function: Callable[..., Any], form: Rope, layouts: Sequence[Layout]) -> Iterator[Rope]:
    """The layouts that give the function's values on one sample, the plainest first."""
    for layout, tables in product(layouts, _TABLES[-1:] if form.packing == "complex" else _TABLES):
        rope = replace(form, tables=tables)
        pairings = _PAIRINGS[1:2] if tables == "alternating" else _PAIRINGS
        inputs = _sample(rope, layout, FP32, _SIZES[0])
        with suppress(SampleError), errors_as_refusals():
            actual = _as_list(_traced(function, rope, inputs))
            for sin_first, backwards, (interleaved, separates) in product(_BOTH, _BOTH, pairings):
                guess = replace(
                    rope,
                    sin_first=sin_first,
                    backwards=backwards,
                    interleaved=interleaved,
                    separates=separates,
                )
                with torch.no_grad():
                    distance = numbers.distance(actual, _as_list(_expected(guess, layout, inputs)))
                if distance <= 1:
                    yield guess


def _agrees(
    function: Callable[..., Any], rope: Rope, layout: Layout, dtypes: Dtypes, passed: int = 0
) -> bool:
    if (is_complex := rope.packing == "complex") and dtypes[1] != torch.float32:
        return False
    # Unless the function may compare sizes, broadcasting need not be tried in every dtype.
    for sizes in _SIZES if dtypes == FP32 or is_complex else _SIZES[:1]:
        inputs = _sample(rope, layout, dtypes, sizes, passed)
        try:
            with errors_as_refusals():
                actual = numbers.evaluate(partial(_traced, function, rope, inputs), inputs)
                expected = numbers.evaluate(partial(_expected, rope, layout, inputs), inputs)
        except SampleError:
            return False
        if numbers.distance(actual, expected) > 1:
            return False
    return True


def _expected(rope: Rope, layout: Layout, inputs: Sequence[Tensor]) -> numbers.Outputs:
    inputs = unpacked(rope, _packed(rope, inputs)) or ()
    if layout not in _LAYOUTS:
        inputs = [*inputs[:-2], *(standard_table(table, layout[1]) for table in inputs[-2:])]
    return rotate(reference.rope, rope, layout[1], inputs, reference.rope_one)


def _concatenates(function: Callable[..., Any], rope: Rope, layout: Layout) -> bool:
    """Whether transposed heads come out contiguous, which a later `view` may rely on."""
    inputs = _sample(rope, layout, FP32, _SIZES[0])
    heads = [x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in inputs[:-2]]
    return any(
        result.is_contiguous() for result in _as_list(function(*_packed(rope, [*heads, *inputs[-2:]])))
    )


def _sample(rope: Rope, layout: Layout, dtypes: Dtypes, sizes: Any, passed: int = 0) -> list[Tensor]:
    (dimensions, heads_axis, table_rank), (batch, table_batch, length, rotary, heads) = layout, sizes
    leading, table = [batch, length][4 - dimensions :], [table_batch, length][table_rank == 2 :]
    if table_rank == 4:
        table.insert(heads_axis, 1)
    shapes = [[*leading[:heads_axis], count, *leading[heads_axis:], rotary + passed] for count in heads]
    entries = rotary // 2 if rope.tables == "pairs" else rotary
    return [
        *(numbers.sample(shape, dtypes[0], seed) for seed, shape in enumerate(shapes[: rope.rotated])),
        *(numbers.sample([*table, entries], dtypes[1], seed) for seed in (2, 3)),
    ]


def _packed(rope: Rope, inputs: Sequence[Tensor]) -> list[Any]:
    """As the function takes them."""
    *heads, cos, sin = inputs
    if rope.packing == "complex":
        return [*heads, torch.view_as_complex(cos.unflatten(-1, (-1, 2)))]
    return [*heads, (cos, sin)] if rope.packing == "pair" else [*inputs]


def _traced(function: Callable[..., Any], rope: Rope, inputs: Sequence[Tensor]) -> numbers.Outputs:
    # Llama's own code asserts the shape of its complex table.
    result: numbers.Outputs = polynomial_result(function, _packed(rope, inputs), rope.packing == "complex")
    if type(result) is not (tuple if rope.rotated == 2 else Tensor):
        raise Refusal("it does not return the tensors that it is given to turn")
    return result


def _as_list(outputs: numbers.Outputs) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)
