"""A tile is ROWS groups of COLS tokens. Scores are compared as integers in their order, with NaN on top.

A token's key is its score less the logarithm of its noise, and the largest key wins a draw.
"""

import triton
import triton.language as tl

from ...runtime.triton_launch import kernel
from ...runtime.triton_tiles import own_tiles

HIGHEST, LOWEST = tl.constexpr(2**31 - 1), tl.constexpr(-(2**31))
INFINITY, MINUS_INFINITY = tl.constexpr(0x7F800000), tl.constexpr(-0x7F800001)
NO_KEY = tl.constexpr(float("-inf"))
# Ascend's compiler has no `while`. For a million tokens, the chance of needing more is under 1e-70.
MOST_RIVALS = tl.constexpr(128)


@triton.jit
def _level(score: tl.tensor) -> tl.tensor:
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    return tl.where(score == score, bits ^ ((bits >> 31) & HIGHEST), HIGHEST)


@triton.jit
def _score(level: tl.tensor) -> tl.tensor:
    return (level ^ ((level >> 31) & HIGHEST)).to(tl.float32, bitcast=True)


@triton.jit
def _gap(level: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """A key is relative to a peak, since at a low temperature a score would swamp the noise."""
    return tl.where(level > MINUS_INFINITY, _score(level) - _score(peak), NO_KEY)


@kernel
def score_groups(
    logits: tl.tensor,
    noise: tl.tensor,
    seen: tl.tensor,
    ends: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    keys: tl.tensor,
    tiles: tl.int32,
    bans_ends: tl.int32,
    penalty: tl.float32,
    temperature: tl.float32,
    end_count: tl.int32,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (SIZE + COLS - 1) // COLS
    ACROSS: tl.constexpr = (GROUPS + ROWS - 1) // ROWS
    first, last, step = own_tiles(tiles, LOOPS)
    for tile in range(first, last, step):
        row, groups = tl.cast(tile // ACROSS, tl.int64), tile % ACROSS * ROWS + tl.arange(0, ROWS)
        tokens = groups[:, None] * COLS + tl.arange(0, COLS)[None, :]
        places, exists = row * SIZE + tokens, tokens < SIZE
        score = tl.load(logits + places, exists, 0.0).to(tl.float32)
        if seen is not None:
            worse = tl.where(score < 0, score * penalty, score / penalty)
            score = tl.where(tl.load(seen + places, exists, 0) != 0, worse, score)
        if ends is not None:
            for index in range(bans_ends * end_count):
                score = tl.where(tokens == tl.load(ends + index).to(tl.int32), NO_KEY, score)
        if noise is not None:
            score = score / temperature
        level = tl.where(exists, _level(score), LOWEST)
        peak, outputs = tl.max(level, 1), row * GROUPS + groups
        if noise is None:
            is_best = level == peak[:, None]
        else:
            key = _gap(level, peak[:, None]) - tl.log(tl.load(noise + places, exists, 1.0).to(tl.float32))
            best = tl.max(key, 1)
            is_best = key == best[:, None]
            tl.store(keys + outputs, best, groups < GROUPS)
        if scores is not None:
            tl.store(scores + places, level, exists)
        tl.store(peaks + outputs, peak, groups < GROUPS)
        tl.store(winners + outputs, tl.min(tl.where(is_best, tokens, SIZE - 1), 1), groups < GROUPS)


@triton.jit
def _places(
    groups: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """Of a tile of the `count` listed groups, or else of all. Past the last, they are SIZE or more."""
    listed = start + tl.arange(0, ROWS)[:, None]
    if groups is not None:
        listed = tl.load(groups + listed, listed < count, SIZE // COLS + 1)
    return listed * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def _kth_largest(
    levels: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """By bisection, in which each bound moves on to a level that occurs. It is `low` if there are fewer."""
    for _round in range(32):
        if low < high:
            middle, reached = (low >> 1) + (high >> 1) + ((low | high) & 1), tl.zeros((ROWS, COLS), tl.int32)
            above, below = tl.full((ROWS, COLS), HIGHEST, tl.int32), tl.full((ROWS, COLS), LOWEST, tl.int32)
            for start in range(0, count, ROWS):
                places = _places(groups, start, count, SIZE, ROWS, COLS)
                level = tl.load(levels + places, places < SIZE, LOWEST)
                reached += (level >= middle).to(tl.int32)
                above = tl.minimum(above, tl.where(level >= middle, level, HIGHEST))
                below = tl.maximum(below, tl.where(level < middle, level, LOWEST))
            found = tl.sum(reached)
            if found < k:
                high = tl.max(below)
            else:
                low = tl.min(above)
                high = tl.where(found == k, low, high)
    return low


@triton.jit
def _best(keys: tl.tensor, tokens: tl.tensor, best: tl.tensor, token: tl.tensor):  # type: ignore[no-untyped-def]
    """The earlier token wins a tie."""
    key = tl.max(keys)
    first = tl.min(tl.where(keys == key, tokens, HIGHEST))
    return tl.maximum(key, best), tl.where(key > best, first, token)


@triton.jit
def _filter(
    token: tl.tensor,
    top: tl.tensor,
    noise: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    kept: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """A token that is filtered out gives way to the best key among those above it."""
    GROUPS: tl.constexpr = (SIZE + COLS - 1) // COLS
    least, count = tl.full((), MINUS_INFINITY, tl.int32), tl.full((), 0, tl.int32)
    # The k best tokens are in the groups with the k best peaks.
    if top_k > 0:
        least = _kth_largest(peaks, None, (GROUPS + COLS - 1) // COLS, top_k, least, top, GROUPS, ROWS, COLS)
    for first in range(0, GROUPS, ROWS * COLS):
        groups = first + tl.arange(0, ROWS * COLS)
        is_listed = (tl.load(peaks + groups, groups < GROUPS, LOWEST) >= least).to(tl.int32)
        tl.store(kept + count + tl.cumsum(is_listed, 0) - 1, groups, is_listed != 0)
        count += tl.sum(is_listed)
    tl.debug_barrier()
    if top_k > 0:
        least = _kth_largest(scores, kept, count, top_k, least, top, SIZE, ROWS, COLS)

    is_open = count > 0
    for _round in range(MOST_RIVALS):
        if is_open:
            own = tl.load(scores + token)
            total, above = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
            keys, rivals = tl.full((ROWS, COLS), NO_KEY, tl.float32), tl.zeros((ROWS, COLS), tl.int32)
            for start in range(0, count, ROWS):
                tokens = _places(kept, start, count, SIZE, ROWS, COLS)
                level = tl.load(scores + tokens, tokens < SIZE, LOWEST)
                gap = tl.where(level >= least, _gap(level, top), NO_KEY)
                share, is_above = tl.exp(gap), (level > own) | ((level == own) & (tokens > token))
                total, above = total + share, above + tl.where(is_above, share, 0.0)
                key = gap - tl.log(tl.load(noise + tokens, tokens < SIZE, 1.0).to(tl.float32))
                wins = is_above & (share >= min_p) & (key > keys)
                keys, rivals = tl.where(wins, key, keys), tl.where(wins, tokens, rivals)
            _, rival = _best(keys, rivals, tl.full((), NO_KEY, tl.float32), -1)
            is_in = (own >= least) & (tl.exp(_gap(own, top)) >= min_p)
            is_in &= (top_p >= 1) | (tl.sum(above) < top_p * tl.sum(total))
            is_open = tl.where(is_in, -1, rival) >= 0
            token = tl.where(is_open, rival, token)
    return token


@triton.jit
def _count_up(counters: tl.tensor, count: tl.tensor, COLS: tl.constexpr) -> None:
    for start in range(0, count, COLS):
        places = start + tl.arange(0, COLS)
        later = tl.load(counters + places, places < count, 0) + 1
        tl.debug_barrier()  # Several threads may read each one.
        tl.store(counters + places, later, places < count)


@kernel
def choose_tokens(
    noise: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    keys: tl.tensor,
    kept: tl.tensor,
    ends: tl.tensor,
    pad: tl.tensor,
    tokens: tl.tensor,
    unfinished: tl.tensor,
    log: tl.tensor,
    seen: tl.tensor,
    position: tl.tensor,
    position_ids: tl.tensor,
    rows: tl.int32,
    step: tl.int64,
    top_k: tl.int32,
    top_p: tl.float32,
    min_p: tl.float32,
    end_count: tl.int32,
    position_count: tl.int32,
    id_count: tl.int32,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (SIZE + COLS - 1) // COLS
    first, last, stride = own_tiles(rows, LOOPS)
    for index in range(first, last, stride):
        row = tl.cast(index, tl.int64)
        own_peaks, own_winners, goes_on = (
            peaks + row * GROUPS,
            winners + row * GROUPS,
            tl.load(unfinished + row),
        )
        top, token = tl.full((), LOWEST, tl.int32), tl.full((), 0, tl.int32)
        for start in range(0, GROUPS, ROWS * COLS):
            groups = start + tl.arange(0, ROWS * COLS)
            level = tl.load(own_peaks + groups, groups < GROUPS, LOWEST)
            top, token = _best(level, tl.load(own_winners + groups, groups < GROUPS, 0), top, token)
        if noise is not None:
            tl.device_assert(
                (top > MINUS_INFINITY) & (top < INFINITY), "the probabilities contain inf or nan"
            )
            best = tl.full((), NO_KEY, tl.float32)
            for start in range(0, GROUPS, ROWS * COLS):
                groups = start + tl.arange(0, ROWS * COLS)
                key = _gap(tl.load(own_peaks + groups, groups < GROUPS, LOWEST), top)
                key += tl.load(keys + row * GROUPS + groups, groups < GROUPS, 0.0)
                best, token = _best(key, tl.load(own_winners + groups, groups < GROUPS, 0), best, token)
        if scores is not None:
            own_noise, own_scores, own_kept = noise + row * SIZE, scores + row * SIZE, kept + row * GROUPS
            token = _filter(
                token, top, own_noise, own_scores, own_peaks, own_kept, top_k, top_p, min_p, SIZE, ROWS, COLS
            )

        chosen = token.to(tl.int64)
        if ends is not None:
            chosen = tl.where(goes_on != 0, chosen, tl.load(pad))
            for end in range(end_count):
                goes_on = tl.where(chosen == tl.load(ends + end), 0, goes_on)
            tl.store(unfinished + row, goes_on)
        tl.store(tokens + row, chosen)
        tl.store(log + step * 2 * rows + row, chosen)
        tl.store(log + (step * 2 + 1) * rows + row, goes_on)
        if seen is not None:
            if (chosen >= 0) & (chosen < SIZE):
                tl.store(seen + row * SIZE + chosen, 1)
    if first == 0:
        if position is not None:
            _count_up(position, position_count, COLS)
        if position_ids is not None:
            _count_up(position_ids, id_count, COLS)
