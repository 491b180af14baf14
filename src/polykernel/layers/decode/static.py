"""A call with `cache_implementation="static"`, which asks transformers to compile the step."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..._compat import generation
from ..._compat.modules import forward_hooks, is_compiled, is_watched
from ..binding import is_ours
from .callbacks import has_callbacks

_LAYERS = "StaticLayer", "StaticSlidingWindowLayer"


def name_of_unseen_cache(given: Mapping[str, Any]) -> str | None:
    """Of a StaticCache that only this call will see."""
    name, cache = next(
        ((name, x) for name, x in given.items() if type(x).__name__ == "StaticCache"), (None, None)
    )
    if cache is None or generation.was_passed_in(cache) or given["generation_config"].return_dict_in_generate:
        return None
    return (
        name
        if not cache.offloading and all(type(each).__name__ in _LAYERS for each in cache.layers)
        else None
    )


def dynamic_cache_for(model: Any) -> Any:
    return sys.modules["transformers"].DynamicCache(config=model.config.get_text_config(decoder=True))


def asks_for_compiler(model: Any, config: Any) -> bool:
    """Beyond its choice of a cache."""
    return config.compile_config is not None or any(map(is_compiled, model.modules()))


def may_take_an_extra_step(model: Any) -> bool:
    """Whether no code of the user's would notice."""
    modules = [*model.modules()]
    wrapped = (each for each in modules if "forward" in vars(each) and not is_ours(each, "forward"))
    is_seen = (
        is_watched(nn.Module) or has_callbacks(modules) or any(any(forward_hooks(each)) for each in modules)
    )
    return not is_seen and all(map(is_compiled, wrapped))


class CompiledSteps:
    """As a `Decoder`, for a step that torch.compile runs. Its guards are checked while the device works."""

    refusal, has_replayed = "it left its static cache to torch.compile", False

    def __init__(self, model: Any, length: int) -> None:
        self.forward, self.position, self.is_running = model, length, False

    def step(self, inputs: Mapping[str, Any], launched: Any) -> Any:
        self.position, self.is_running = self.position + 1, True
        return launched or self.forward(**inputs)

    def launch(self, inputs: Mapping[str, Any]) -> Any:
        return self.forward(**inputs)

    def stops_for_a_change(self) -> bool:
        return False

    def close(self, *, is_returned: bool) -> None:
        self.is_running = False
