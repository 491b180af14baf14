"""Reading DEPTH weights from each of some rows: dense ones, or 4-bit codes with a scale to each BLOCK.

Codes are read eight to a word. With a `table` they are bitsandbytes', and without one MXFP4's.
"""

import triton
import triton.language as tl

from ...runtime.triton_math import dot
from ..mx.triton_codes import decode
from ..nf4 import reference

GROUP = tl.constexpr(reference.GROUP)


@triton.jit
def load_block(
    weight: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    like: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Each is read once, and should not push the activations out of the cache."""
    if BLOCK > 0:
        # With one word in each load, a thread has the codes for the eight inputs that it loads.
        places = start // 8 + tl.arange(0, DEPTH // 8)[None, :]
        words = weight + tl.multiple_of(rows * (WIDTH // 8) + places, [1, 1])
        block = tl.load(words, exists & (places < WIDTH // 8), 0, eviction_policy="evict_first")
    else:
        places = start + tl.arange(0, DEPTH)[None, :]
        block = tl.load(
            weight + rows * WIDTH + places, exists & (places < WIDTH), 0.0, eviction_policy="evict_first"
        )
        block = block.to(like.dtype.element_ty)
    return block


@triton.jit
def load_scales(
    scales: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """As they are stored, so that nothing waits for them yet."""
    stored = 0
    if BLOCK > 0:
        blocks = start // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]
        stored = tl.load(scales + rows * (WIDTH // BLOCK) + blocks, exists & (blocks < WIDTH // BLOCK), 0)
    return stored


@triton.jit
def factors_of(
    stored: tl.tensor,
    scale_table: tl.tensor,
    group_scales: tl.tensor,
    offset: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
) -> tl.tensor:
    """One for each word."""
    factors = stored
    if BLOCK > 0:
        if NESTED:
            blocks = start // BLOCK + tl.arange(0, stored.shape[1])[None, :]
            groups = group_scales + ((rows * (WIDTH // BLOCK) + blocks).to(tl.uint64) // GROUP).to(tl.int64)
            of_group = tl.load(groups, exists & (blocks < WIDTH // BLOCK), 0.0).to(tl.float32)
            factors = tl.load(scale_table + stored.to(tl.int32)).to(tl.float32) * of_group
            factors += tl.load(offset).to(tl.float32)
        elif stored.dtype == tl.uint8:
            factors = decode(tl.full((), 2, tl.int32), stored.to(tl.int32), 4, 1, 1)  # The code of 1.
        factors = tl.broadcast_to(
            factors.to(tl.float32)[:, :, None], (stored.shape[0], stored.shape[1], BLOCK // 8)
        )
        factors = tl.reshape(factors, (stored.shape[0], stored.shape[1] * (BLOCK // 8)))
    return factors


@triton.jit
def value_in_lane(table: tl.tensor, SHUFFLES: tl.constexpr) -> tl.tensor:
    """Triton takes it for one number, but each lane has that of the code in its own low four bits."""
    value = 0.0
    if SHUFFLES:
        code = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1) & 15
        if table is None:
            value = decode(code, tl.full((), 127, tl.int32), 4, 1, 1)
        else:
            address = table.to(tl.int64) + 4 * code
            value = tl.inline_asm_elementwise(
                "ld.global.f32 $0, [$1];", "=f,l", [address], tl.float32, True, 1
            )
    return value


@triton.jit
def _values(
    words: tl.tensor, table: tl.tensor, own: tl.tensor, INDEX: tl.constexpr, SHUFFLES: tl.constexpr
) -> tl.tensor:
    """Of one code in each word. bitsandbytes has the first of two in a byte's high half."""
    if table is None:
        codes = words >> (4 * INDEX)
    else:
        codes = words >> (4 * (INDEX ^ 1))
    if SHUFFLES:  # It takes the lane's number from the low five bits: no mask, and no address.
        values = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [own, codes], tl.float32, True, 1
        )
    elif table is None:
        values = decode(codes, tl.full((), 127, tl.int32), 4, 1, 1)
    else:
        values = tl.load(table + (codes & 15))
    return values


@triton.jit
def _half(x: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    even, odd = tl.split(x)
    if WHICH == 1:
        even = odd
    return even


@triton.jit
def _four(
    words: tl.tensor,
    factors: tl.tensor,
    table: tl.tensor,
    own: tl.tensor,
    FIRST: tl.constexpr,
    SHUFFLES: tl.constexpr,
) -> tl.tensor:
    """Every other weight of a word."""
    a, b = _values(words, table, own, FIRST, SHUFFLES), _values(words, table, own, FIRST + 2, SHUFFLES)
    c, d = _values(words, table, own, FIRST + 4, SHUFFLES), _values(words, table, own, FIRST + 6, SHUFFLES)
    return tl.join(tl.join(a * factors, c * factors), tl.join(b * factors, d * factors))


@triton.jit
def add_products(
    sums: tl.tensor,
    block: tl.tensor,
    factors: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    own: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SHUFFLES: tl.constexpr,
) -> tl.tensor:
    """With one row of inputs, there is a sum for each load of a thread."""
    if BLOCK == 0:
        terms = block.to(tl.float32) * x
        sums += tl.sum(tl.reshape(terms, (sums.shape[0], sums.shape[1], x.shape[1] // sums.shape[1])), 2)
    elif ROWS == 1:
        eights, terms = tl.reshape(x, (1, block.shape[1], 2, 2, 2)), tl.zeros_like(sums)
        for index in tl.static_range(8):
            inputs = _half(_half(_half(eights, index % 2), index // 2 % 2), index // 4)
            terms = tl.fma(_values(block, table, own, index, SHUFFLES), inputs, terms)
        sums = tl.fma(terms, factors, sums)
    else:
        even, odd = (
            _four(block, factors, table, own, 0, SHUFFLES),
            _four(block, factors, table, own, 1, SHUFFLES),
        )
        sums = dot(tl.reshape(tl.join(even, odd), (block.shape[0], x.shape[0])).to(x.dtype), x, sums)
    return sums
