"""Rotary functions are recognised with their layout, and look-alikes are not."""

import pytest
import torch

from polykernel.recognize import Recognizer, Rope, Unrecognized


def halves(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def rotary(rotate):
    def apply(q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return rotate(q, cos, sin), rotate(k, cos, sin)

    return apply


def whole(x, cos, sin):
    return x * cos + halves(x) * sin


def leading_part(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat((whole(x[..., :width], cos, sin), x[..., width:]), dim=-1)


@pytest.mark.parametrize(
    ("rotate", "options", "expected"),
    [
        (whole, {}, (False, False, (4, 1))),
        (whole, {"unsqueeze_dim": 2}, (False, False, (4, 2))),
        (leading_part, {}, (False, True, (4, 1))),
        (lambda x, cos, sin: sin * neighbours(x) + cos * x, {}, (True, False, (4, 1))),
    ],
)
def test_layouts(rotate, options, expected):
    found = Recognizer().rope(rotary(rotate), (), options)
    assert isinstance(found, Rope), found
    assert (found.interleaved, found.partial, found.layouts[0]) == expected
    assert len(found.dtypes) == 9


def test_a_function_is_not_confirmed_in_dtypes_where_its_result_has_another():
    found = Recognizer().rope(rotary(lambda x, cos, sin: whole(x.float(), cos, sin)), (), {})
    assert (torch.bfloat16, torch.float32) in found.dtypes
    assert (torch.bfloat16, torch.bfloat16) not in found.dtypes


def hides_its_clamp(x, cos, sin):
    try:
        x = x.clamp(-1e4, 1e4)
    finally:
        return whole(x, cos, sin)  # noqa: B012


LOOK_ALIKES = {
    "mirrors": (lambda x, cos, sin: halves(x) * sin - x * cos, "layouts"),
    "second half of the tables": (
        lambda x, *tables: whole(x, *(torch.cat([t.chunk(2, -1)[1]] * 2, -1) for t in tables)),
        "layouts",
    ),
    "no gradient for the turn": (lambda x, cos, sin: x * cos + halves(x.detach()) * sin, "detach"),
    "hides its clamp": (hides_its_clamp, "clamp"),
    "first row's positions": (lambda x, cos, sin: whole(x, cos[:1], sin[:1]), "layouts"),
    "scaled": (lambda x, cos, sin: whole(x, cos, sin) * 1.000001, "constant"),
    "clamped": (lambda x, cos, sin: whole(x, cos, sin).clamp(-1e4, 1e4), "clamp"),
    "truncated": (lambda x, cos, sin: whole(x, cos, sin)[..., :4096, :], "fixed size"),
    "long sequences differ": (lambda x, cos, sin: whole(x, cos, sin) if x.shape[-2] < 4096 else x, "shape"),
    "tables without gradient": (lambda x, cos, sin: whole(x, cos.detach(), sin), "detach"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.parametrize("single", [False, True])
def test_look_alikes(name, single):
    rotate, cause = LOOK_ALIKES[name]

    def turn_one(x, cos, sin):
        return rotate(x, cos.unsqueeze(1), sin.unsqueeze(1))

    found = Recognizer().rope(turn_one if single else rotary(rotate), (), {}, (None,) * (3 if single else 4))
    assert isinstance(found, Unrecognized)
    assert cause in found.reason
