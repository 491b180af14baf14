"""The recurrences that a model of transformers writes out, with no function that we could stand in for."""

import inspect
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from torch import nn

from ..._compat.modules import forward_of
from .recognition import calls_a_recurrence, is_transformers

STATES = "cache", "cache_params", "past_key_values", "state", "use_cache"  # Names of parameters.
_ATTENTION = re.compile("softmax|logsumexp|ATTENTION_FUNCTIONS|scaled_dot_product|flash_att", re.IGNORECASE)


def has_attention(module: nn.Module) -> bool:
    return any(_attends(cls) for cls in {*map(type, module.modules())})


def written_out_mixers(module: nn.Module, in_attention: bool = False) -> Iterator[nn.Module]:
    """Of a decoder's layer. Whatever mixes tokens must take a state, or the model could not decode.

    In attention, the parts that choose or compress keys take one too, but go by its mask.
    """
    for child in module.children():
        cls: Any = type(child)
        if calls_a_recurrence(forward_of(cls)):
            continue
        may_mix = not in_attention or any(isinstance(each, nn.Conv1d) for each in child.children())
        if may_mix and _takes_a_state(cls) and not _has_other_mixers(child):
            yield child
        else:
            yield from written_out_mixers(child, in_attention or _attends(cls))


def _has_other_mixers(module: nn.Module) -> bool:
    return has_attention(module) or any(
        calls_a_recurrence(forward_of(type(each))) for each in module.modules()
    )


def _takes_a_state(cls: type[nn.Module]) -> bool:
    function = inspect.unwrap(forward_of(cls))
    return is_transformers(function) and not inspect.signature(function).parameters.keys().isdisjoint(STATES)


@lru_cache(maxsize=256)
def _attends(cls: type) -> bool:
    methods = (each for base in cls.__mro__ for each in vars(base).values() if inspect.isfunction(each))
    own = (each for each in map(inspect.unwrap, methods) if is_transformers(each))
    return any(_ATTENTION.search(name) for each in own for name in each.__code__.co_names)
