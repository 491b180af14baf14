"""A call with a static cache, which asks transformers to compile the step."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch import nn

from ..._compat import generation
from ..._compat.modules import forward_hooks, is_compiled, is_watched, own_buffers, own_parameters
from ...recognize import Experts
from ..binding import is_ours
from ..padding.copies import plain_copies
from ..record import record_of
from .callbacks import has_callbacks

_LAYERS = "StaticLayer", "StaticSlidingWindowLayer"


def name_of_unseen_cache(given: Mapping[str, Any]) -> str | None:
    """Of a StaticCache that only this call will see."""
    name, found = next(
        ((name, x) for name, x in given.items() if type(x).__name__ == "StaticCache"), (None, None)
    )
    if found is None or generation.was_passed_in(found) or given["generation_config"].return_dict_in_generate:
        return None
    return (
        name
        if not found.offloading and all(type(each).__name__ in _LAYERS for each in found.layers)
        else None
    )


def dynamic_cache_for(model: Any) -> Any:
    return sys.modules["transformers"].DynamicCache(config=model.config.get_text_config(decoder=True))


def asks_for_compiler(model: Any, config: Any) -> bool:
    """Beyond its choice of a cache."""
    return config.compile_config is not None or any(map(is_compiled, model.modules()))


class WithOwnForwards:
    """The loop's `self`. For one token our forwards would only add to the guards that each step must check.

    So torch.compile gets a copy of the modules without them, which shares their tensors.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tables: list[tuple[Any, Any, dict[str, Any]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        return self._model(**inputs)

    def get_compiled_call(self, config: Any) -> Any:
        # The prompt's pass comes first, and may add hooks that capture outputs.
        compiled = cache(lambda: self._compile(config))
        return lambda **inputs: compiled()(**inputs)

    def _compile(self, config: Any) -> Any:
        if not _may_be_copied(modules := [*self._model.modules()]):
            return self._model.get_compiled_call(config)
        copies = plain_copies(modules)
        for module, copy in copies.items():
            for table in (own_parameters, own_buffers):
                table(copy).update(table(module))  # type: ignore[attr-defined]
        vars(root := copies[self._model]).pop(generation.COMPILED_CALL, None)
        compiled = root.get_compiled_call(config)  # type: ignore[operator]
        vars(root).pop(generation.COMPILED_CALL, None)  # It would be a cycle that holds the weights.
        for module, copy in copies.items():
            self._tables += [(table(module), table(copy), dict(table(copy))) for table in (vars, own_buffers)]
        return compiled

    def close(self) -> None:
        """A forward may have set attributes or buffers, as dynamic RoPE's does."""
        for own, copied, before in self._tables:
            own.update({name: x for name, x in copied.items() if before.get(name) is not x})


def _may_be_copied(modules: Sequence[nn.Module]) -> bool:
    """No code of the user's may meet a copy, and a model's own experts may not compile."""
    wrapped = any("forward" in vars(each) and not is_ours(each, "forward") for each in modules)
    has_hooks = is_watched(nn.Module) or any(any(forward_hooks(each)) for each in modules)
    has_experts = any(isinstance(getattr(record_of(each), "formula", None), Experts) for each in modules)
    return not (
        wrapped or has_hooks or has_experts or has_callbacks(modules) or any(map(is_compiled, modules))
    )
