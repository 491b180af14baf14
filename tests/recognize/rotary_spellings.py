"""Rotary functions as people write them. pytest leaves the assertions in this file as they are."""

import torch


def broadcastable(table, x):
    rank = x.ndim
    assert 0 <= 1 < rank
    assert table.shape == (x.shape[1], x.shape[-1])
    return table.view(*[size if axis == 1 or axis == rank - 1 else 1 for axis, size in enumerate(x.shape)])


def by_complex_product(q, k, table):
    """In the manner of Llama's first release."""
    pairs = [torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) for x in (q, k)]
    table = broadcastable(table, pairs[0])
    new_q, new_k = (torch.view_as_real(x * table).flatten(3) for x in pairs)
    return new_q.type_as(q), new_k.type_as(k)


def clockwise(x, cos, sin):
    """In the manner of nanochat."""
    assert x.ndim == 4
    half = x.shape[3] // 2
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * cos + second * sin, first * (-sin) + second * cos], 3).to(x.dtype)


def clockwise_in_fp32(x, cos, sin):
    """In the manner of modded-nanogpt, whose tables have no batch."""
    cos, sin = cos[None, :, None, :], sin[None, :, None, :]
    first, second = x.to(dtype=torch.float32).chunk(2, dim=-1)
    return torch.cat((first * cos + second * sin, first * (-sin) + second * cos), 3).type_as(x)


def filling(x, tables):
    cos, sin = tables
    cos, sin = cos[:, :, None, 0::2].to(x.device), sin[:, :, None, 1::2].to(device=x.device)
    result = torch.empty_like(x)
    result[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    result[..., 1::2] = x[..., 0::2] * sin + x[..., 1::2] * cos
    return result


def quarter_turn(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def by_sections(q, k, cos, sin, sections):
    """In the manner of Qwen2-VL's first release: time, height and width each turn their own elements."""
    cos = torch.cat([part[i % 3] for i, part in enumerate(cos.split(sections * 2, -1))], -1).unsqueeze(1)
    sin = torch.cat([part[i % 3] for i, part in enumerate(sin.split(sections * 2, -1))], -1).unsqueeze(1)
    return (q * cos) + (quarter_turn(q) * sin), sin * quarter_turn(k) + cos * k
