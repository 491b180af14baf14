"""The lengths of a batch's sequences: quantiles, so that the share of padding owes nothing to luck."""

import math
from itertools import cycle
from statistics import NormalDist

SHORTEST = 2  # A token, and one to predict.
CHAT_SIGMA, CHAT_MEAN = 0.8, 256  # Of a log-normal distribution: many short conversations, and a few long.
FEWEST_DOCUMENTS = 4

Span = tuple[int, int]


def padded_lengths(rows: int, length: int, span: Span | None) -> list[int]:
    """Evenly over `span`, or else like chats of which the longest fills its row."""
    if span:
        return _evenly(rows, span)
    weights = _chat_weights(rows)
    return [max(SHORTEST, round(length * weight / weights[-1])) for weight in weights]


def packed_lengths(length: int, span: Span | None, longest: int) -> list[int]:
    """Documents that fill a row, evenly over `span` or else like chats. The last is cut to fit."""
    if span:
        sizes = _evenly(math.ceil(2 * length / sum(span)), span)
    else:
        weights = _chat_weights(max(FEWEST_DOCUMENTS, length // CHAT_MEAN))
        scale = length / sum(weights)
        sizes = [min(longest, max(SHORTEST, math.ceil(scale * weight))) for weight in weights]
    documents, supply = [], cycle(sizes)
    while length:
        documents.append(min(next(supply), length))
        length -= documents[-1]
    return documents


def _evenly(count: int, span: Span) -> list[int]:
    low, high = span
    return [high - round((high - low) * index / max(1, count - 1)) for index in reversed(range(count))]


def _chat_weights(count: int) -> list[float]:
    normal = NormalDist(sigma=CHAT_SIGMA)
    return [math.exp(normal.inv_cdf((index + 0.5) / count)) for index in range(count)]
