"""All that a layer's Python can read. While none of it changes, the layer queues the same work."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from itertools import chain, compress
from operator import attrgetter, is_not
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from ..._compat.modules import UNREAD_IN_A_CALL
from ..._compat.subclasses import without_subclass_hooks
from ...runtime import backends
from ..record import ATTRIBUTE

_VALUES = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device, Enum)
_COLLECTIONS = (list, tuple, set, frozenset)
_OPAQUE, _UNHELD = (type, ModuleType), (Tensor, nn.Module)
_LAYOUT, _CODE = attrgetter("requires_grad", "shape", "dtype"), attrgetter("__code__")
_MISSING = object()


def process_settings(device: torch.device) -> tuple[object, ...]:
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return (
        *(cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        *(cuda.math_sdp_enabled(), matmul.fp32_precision, torch.backends.cudnn.enabled),
        *(matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction),
        *(torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype(), backends.forced),
        torch.get_device_module(device).current_stream(device),
    )


def clear_lists(*lists: Any) -> None:
    """A weak reference's callback, whose last argument is that reference."""
    for each in lists[:-1]:
        each.clear()


def _only_asks_for_gradients(hook: object) -> bool:
    """transformers adds one more whenever checkpointing is turned on, as in each GRPO step."""
    is_named = type(hook) is FunctionType and hook.__name__ == "make_inputs_require_grads"
    return is_named and hook.__module__ == "transformers.modeling_utils"


class _Without:
    """A live view of some of a table's values."""

    def __init__(self, table: dict[str, Any], names: Collection[str]) -> None:
        self._table, self._names = table, names

    def __iter__(self) -> Iterator[Any]:
        return iter([value for name, value in [*self._table.items()] if name not in self._names])


class State:
    """The attributes of a layer and of all that they lead to. It keeps no tensor or module alive."""

    def __init__(self, layer: nn.Module, unread: Collection[str] = ()) -> None:
        """`unread` are attributes of the layer itself that its forward never looks at."""
        self._unread = unread
        self._views: list[Iterable[Any]] = []
        self._empty: list[object] = []  # Most containers are, and that is the quickest to check.
        self._plain: list[Iterable[Any]] = []  # Those with no tensor or module, whose values may be held.
        self._homes: list[tuple[dict[str, Any], str]] = []
        self._seen: set[int] = set()
        self._kept: list[object] = []  # So that no other object gets one of the ids.
        self._modules: list[Any] = [layer]
        self._values: list[Any] = []
        self._description: list[object] = []
        self.refusal: str | None = None
        """With one, it never holds."""
        try:
            with without_subclass_hooks():
                self._read(*layer.modules())
        except Exception:  # An attribute may be anything, such as a list that contains itself.
            self.refusal = "it has an attribute that cannot be watched, such as a sparse tensor"
        held = self._views, self._empty, self._plain, self._homes, self._kept, self._values, self._description
        self._modules = [ref(each, partial(clear_lists, *held)) for each in self._modules]

    def _read(self, root: nn.Module, *others: nn.Module) -> None:
        self._description += (
            self._describe_attributes(root, self._unread),
            *map(self._describe_attributes, others),
        )
        self._values += chain.from_iterable(self._plain)
        values = [*chain.from_iterable(self._views)]
        self._is_tensor = [isinstance(value, Tensor) for value in values]
        self._ids, self._tensors = [*map(id, values)], self._facts(values)
        self._addresses = [table[name].data_ptr() for table, name in self._homes]

    def _watch(self, table: dict[str, Any], unread: Collection[str] = ()) -> None:
        self._follow(table, _Without(table, unread) if unread else table.values())
        self._homes += [(table, name) for name, value in table.items() if isinstance(value, Tensor)]

    def _follow(self, container: object, values: Iterable[Any]) -> None:
        if not container:
            self._empty.append(container)
        else:
            (self._views if any(isinstance(x, _UNHELD) for x in values) else self._plain).append(values)

    def holds(self, layer: nn.Module) -> bool:
        return self.is_untouched() or self.adopt(State(layer, self._unread))

    def is_untouched(self) -> bool:
        if self.refusal:
            return False
        plain, values = [*chain.from_iterable(self._plain)], [*chain.from_iterable(self._views)]
        is_same = len(plain) == len(self._values) and not any(map(is_not, plain, self._values))
        if is_same and not any(self._empty) and [*map(id, values)] == self._ids:
            try:
                with without_subclass_hooks():
                    return self._facts(values) == self._tensors
            except (RuntimeError, TypeError):  # Another kind of object has taken a tensor's id.
                pass
        return False

    def adopt(self, now: "State") -> bool:
        """If it is the same. A setting may have been put back, as an equal object."""
        if self.refusal or now.refusal or now._description != self._description:
            return False
        vars(self).update(vars(now))
        return True

    def has_its_memory(self) -> bool:
        """Whether its tensors are where they were, whatever has become of its settings."""
        with without_subclass_hooks():
            now: list[Any] = [table.get(name) for table, name in self._homes]
            return all(isinstance(x, Tensor) for x in now) and [*map(Tensor.data_ptr, now)] == self._addresses

    def _facts(self, values: list[Any]) -> list[list[Any]]:
        tensors = [*compress(values, self._is_tensor)]
        return [[*map(fact, tensors)] for fact in (Tensor.data_ptr, Tensor.stride, _LAYOUT)]

    def _describe_attributes(self, owner: object, unread: Collection[str] = ()) -> object:
        if id(owner) in self._seen:
            return id(owner)
        self._seen.add(id(owner))
        self._watch(attributes := vars(owner), unread)
        self._kept += (attributes[name] for name in (*UNREAD_IN_A_CALL, ATTRIBUTE) if name in attributes)
        read = (
            pair for pair in attributes.items() if pair[0] not in UNREAD_IN_A_CALL and pair[0] not in unread
        )
        return type(owner), {name: id(x) if name == ATTRIBUTE else self._describe(x) for name, x in read}

    def _describe(self, value: Any) -> object:
        if isinstance(value, Tensor):
            facts = id(value), value.data_ptr(), value.shape, value.stride(), value.dtype, value.requires_grad
            return facts, self._describe(vars(value).get("quant_state"))
        if isinstance(value, nn.Module):
            self._modules.append(value)
            return id(value)
        self._kept.append(value)
        if isinstance(value, _VALUES):
            return type(value), value
        if isinstance(value, dict):
            self._watch(value)
            return [
                (name, self._describe(each))
                for name, each in value.items()
                if not _only_asks_for_gradients(each)
            ]
        if isinstance(value, _COLLECTIONS):
            self._follow(value, value)
            return [*map(self._describe, value)]
        if isinstance(value, _OPAQUE) or callable(value) or not hasattr(value, "__dict__"):
            return id(value)
        return self._describe_attributes(value)


class Names:
    """What the functions that ran find under their global names, and what the layers' classes have."""

    def __init__(self, functions: Mapping[CodeType, dict[str, Any]], modules: Iterable[nn.Module]) -> None:
        self._modules = [*map(ref, modules)]
        self._types = [type(each()) for each in self._modules]
        self._places: dict[tuple[int, str], Mapping[str, Any]] = {}
        tables: list[Mapping[str, Any]] = [
            vars(cls) for cls in {b for c in {*self._types, Tensor} for b in c.__mro__}
        ]
        for code, names in functions.items():
            for found in self._follow(names, code.co_names):
                # A registry, such as that of the attention functions, is in its instance or its class.
                owners = (
                    (found, type(found)) if isinstance(found, Mapping) and type(found) is not dict else ()
                )
                inside = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
                tables += [each for each in (found, *inside) if type(each) is dict]
        self._tables = [table.values() for table in {id(table): table for table in tables}.values()]
        self._values = self._read()
        self._functions = [each for each in self._values if type(each) is FunctionType]
        self._codes = [*map(_CODE, self._functions)]

    def hold(self) -> bool:
        now = self._read()
        is_same = len(now) == len(self._values) and not any(map(is_not, now, self._values))
        is_same = is_same and not any(map(is_not, map(_CODE, self._functions), self._codes))
        return is_same and [type(each()) for each in self._modules] == self._types

    def _read(self) -> list[Any]:
        named = [table.get(name, _MISSING) for (_, name), table in self._places.items()]
        return [*named, *chain.from_iterable(self._tables)]

    def _follow(self, table: Mapping[str, Any], names: tuple[str, ...]) -> list[Any]:
        """Also through Python modules, as in `nn.functional.linear`."""
        found, tables = [], [table]
        for each in tables:
            for name in (name for name in names if name in each):
                self._places[id(each), name] = each
                found.append(value := each[name])
                if type(value) is ModuleType and not any(vars(value) is other for other in tables):
                    tables.append(vars(value))
        return found
