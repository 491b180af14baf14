"""Reading thousands of modules at once. Most of the cost is cache misses, so each is visited once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch.nn import Module

from . import FOUND
from .modules import _CALL_BODY, _COMPILED_CALL, _LISTS_HOOKS, _TABLES, children, own_parameters

COMPILED_CALL = _COMPILED_CALL  # The attribute that `module.compile()` sets.
EAGER_CALL = _CALL_BODY  # The method that it compiles.
_IS_KNOWN = _LISTS_HOOKS and FOUND["torch.nn:Module._modules"] and FOUND["torch.nn:Module._parameters"]
_TORCHS_TABLES = {name for name, value in vars(Module()).items() if isinstance(value, (dict, set))}


class Alike(NamedTuple):
    """Modules of one class that have the same attributes."""

    modules: Sequence[Module]
    places: tuple[int, ...]
    weights: Sequence[Any]
    """Each one's own parameter of that name, or None."""
    columns: dict[str, tuple[Any, ...]]
    """Each one's value, by the attribute's name. torch's tables of members and hooks are left out."""


class Census(NamedTuple):
    modules: list[Module]
    """In the order of `model.modules()`, to which the places refer."""
    kinds: list[Alike]
    """The first is the model's alone."""
    hooked: list[Module]
    """All, if hooks cannot be listed."""


def census_of(model: Module) -> Census:
    after, before, backward, before_backward = _TABLES
    places: dict[Module, int] = {}
    groups: dict[object, tuple[Callable[[Any], Any], list[Any], list[str]]] = {}
    hooked, waiting = [], [model]
    while waiting:
        if (module := waiting.pop()) is None or module in places:
            continue
        place = places[module] = len(places)
        own = module.__dict__
        inside: Any
        parameters: Any
        if _IS_KNOWN:
            inside, parameters = module._modules, module._parameters  # A traced module has them elsewhere.
        else:
            inside, parameters = children(module), own_parameters(module)
        if inside:
            waiting += reversed(inside.values())
        if not _IS_KNOWN or own[after] or own[before] or own[backward] or own[before_backward]:
            hooked.append(module)
        try:  # With all of another's attributes, and as many, it has no others.
            read, values, _ = groups[type(module), len(own)]
            values += read(own)
        except KeyError:
            key: object = (type(module), len(own)) if place else None
            names = [name for name in own if name not in _TORCHS_TABLES]
            key = (type(module), *names) if key in groups else key
            read, values, _ = groups.setdefault(key, (_reader(names), [], names))
            values += read(own)
        # TorchScript's tables have no `get`.
        values += module, place, parameters["weight"] if "weight" in parameters else None  # noqa: SIM401
    return Census([*places], [_alike(values, names) for _, values, names in groups.values()], hooked)


def _reader(names: list[str]) -> Callable[[Any], Any]:
    return itemgetter(*names) if len(names) > 1 else lambda own: [own[name] for name in names]


def _alike(values: list[Any], names: list[str]) -> Alike:
    width = len(names) + 3
    *columns, modules, places, weights = (tuple(values[start::width]) for start in range(width))
    return Alike(modules, places, weights, dict(zip(names, columns, strict=True)))


def parameter_tables(modules: Sequence[Module]) -> Iterable[Mapping[str, Any]]:
    return [each._parameters for each in modules] if _IS_KNOWN else map(own_parameters, modules)


def modules_in(model: Module) -> list[Module]:
    """As in its census, even if its class lists them in another way."""
    return census_of(model).modules
