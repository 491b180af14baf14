"""The recurrences' arguments. `axes` is 2 for rows and tokens, and 1 for rows alone."""

from typing import Any

from torch import Tensor

from .._checks import INTEGERS, check_shape, check_tensor
from .._documents import documents_in


def check_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    name: str,
    state: Any,
    cu_seqlens: Any,
    *,
    axes: int,
) -> None:
    *leading, heads, dim, value_dim = _sizes(("v", v), ("q", q), ("k", k), axes)
    _check_all(v, {"g": g, "beta": beta}, (*leading, heads), "one for each of v's heads")
    _check_state(name, state, v, cu_seqlens, (heads, dim, value_dim))


def check_ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    name: str,
    state: Any,
    cu_seqlens: Any,
    *,
    axes: int,
) -> None:
    *leading, heads, dim, value_dim = _sizes(("x", x), ("B", B), ("C", C), axes)
    _check_all(x, {"dt": dt}, (*leading, heads), "one for each of x's heads")
    optional = {name: each for name, each in (("D", D), ("dt_bias", dt_bias)) if each is not None}
    _check_all(x, {"A": A, **optional}, (heads,), "one for each head")
    _check_state(name, state, x, cu_seqlens, (heads, value_dim, dim))


def _sizes(
    values: tuple[str, Tensor], first: tuple[str, Tensor], second: tuple[str, Tensor], axes: int
) -> tuple[int, ...]:
    """The leading axes, the values' heads, the keys' dim and the values'."""
    for name, x in (values, first, second):
        check_tensor(name, x, like=values[1])
        if x.dim() != axes + 2:
            wanted = "[rows, tokens, heads, dim]" if axes == 2 else "[rows, heads, dim]"
            raise ValueError(f"{name} must be {wanted}; got shape {tuple(x.shape)}")
    (*leading, heads, value_dim), (groups, dim) = values[1].shape, first[1].shape[-2:]
    _check_all(
        values[1], dict((first, second)), (*leading, groups, dim), f"to fit {values[0]} and {first[0]}"
    )
    if not groups or heads % groups:
        raise ValueError(
            f"{first[0]} must have a number of heads that divides {values[0]}'s {heads}; got {groups}"
        )
    return *leading, heads, dim, value_dim


def _check_state(name: str, state: Any, x: Tensor, cu_seqlens: Any, shape: tuple[int, ...]) -> None:
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, dtypes=INTEGERS, min_dims=1)
    if state is not None or name == "state":
        _check_all(
            x, {name: state}, (documents_in(x, cu_seqlens), *shape), "a matrix for each document and head"
        )


def _check_all(like: Tensor, tensors: dict[str, Tensor], shape: tuple[int, ...], why: str) -> None:
    for name, x in tensors.items():
        check_tensor(name, x, like=like)
        check_shape(name, x, shape, why)
