"""A call with a static cache, which asks transformers to compile the step."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any
from weakref import ref

from torch import nn

from ..._compat import generation
from ..._compat.modules import forward_hooks, is_compiled, is_watched, own_buffers, own_parameters
from ...recognize import Experts
from ..binding import is_ours
from ..padding.copies import plain_copies
from ..record import record_of
from .callbacks import has_callbacks
from .kept import Kept, state_of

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

    So torch.compile gets a copy of the modules without them.
    """

    def __init__(self, model: Any, kept: Kept) -> None:
        self._model, self._kept = model, kept
        self._copies: _Copies | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        return self._model(**inputs)

    def get_compiled_call(self, config: Any) -> Any:
        # The prompt's pass comes first, and may add hooks that capture outputs.
        compiled = cache(lambda: self._compile(config))
        return lambda **inputs: compiled()(**inputs)

    def _compile(self, config: Any) -> Any:
        model, copies = self._model, self._kept.copies
        if copies is None or is_watched(nn.Module) or not copies.state.holds(model) or not copies.pairs:
            modules = [*model.modules()]
            copies = self._kept.copies = _Copies(modules) if _may_be_copied(modules) else None
        self._copies = copies
        return (copies.pairs[0][1] if copies else model).get_compiled_call(config)

    def close(self) -> None:
        """A forward may have set attributes, as dynamic RoPE's does."""
        for module, copy, before in self._copies.pairs if self._copies else ():
            now = vars(copy).items()
            if changed := {
                name: x for name, x in now if before.get(name) is not x and name not in generation.COMPILED
            }:
                vars(module()).update(changed)
                before.update(changed)


class _Copies:
    """They share the modules' tables of tensors, and go as soon as any module does."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.state, self.pairs = state_of(modules[0]), list[tuple[Any, Any, dict[str, Any]]]()
        forget = partial(_forget, self.pairs)
        for module, copy in plain_copies(modules).items():
            tables = own_parameters(module), own_buffers(module)
            vars(copy).update(
                {name: x for name, x in vars(module).items() if any(x is each for each in tables)}
            )
            for name in generation.COMPILED:
                vars(copy).pop(name, None)
            self.pairs.append((ref(module, forget), copy, dict(vars(copy))))


def _forget(pairs: list[Any], _: object) -> None:
    for _module, copy, _before in pairs:
        vars(copy).clear()  # The compiled call and its model are a cycle.
    pairs.clear()


def _may_be_copied(modules: Sequence[nn.Module]) -> bool:
    """No code of the user's may meet a copy, and a model's own experts may not compile."""
    wrapped = any("forward" in vars(each) and not is_ours(each, "forward") for each in modules)
    has_hooks = is_watched(nn.Module) or any(any(forward_hooks(each)) for each in modules)
    has_experts = any(isinstance(getattr(record_of(each), "formula", None), Experts) for each in modules)
    if wrapped or has_hooks or has_experts or has_callbacks(modules) or any(map(is_compiled, modules)):
        return False
    return state_of(modules[0]).refusal is None
