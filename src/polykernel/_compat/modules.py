"""The insides of a `torch.nn.Module`, and what other libraries keep on one."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from torch.compiler import is_compiling, is_dynamo_compiling
from torch.jit import ScriptModule
from torch.nn import Linear, Module
from torch.nn.modules import linear

from . import private, probe

_EMPTY, _GETATTR = Module(), Module.__getattr__
# The tables of hooks that only saving and loading run, and the checkpoint round a layer's forward, which TRL
# makes anew after each pass of its reference.
UNREAD_IN_A_CALL = {"_gradient_checkpointing_func", *(name for name in vars(_EMPTY) if "state_dict" in name)}
GRADIENT_HOOKS = (
    "_require_grads_hook",
    "_require_grads_hooks",
)  # The handles that a model of transformers keeps.


def _attribute(library: str, name: str) -> str:
    """The name of an attribute that only a test can look for. No instance has the empty one."""
    return name if probe(f"{library}:Module.{name}", lambda: None) else ""


# Accelerate keeps its hook in the first, and puts a wrapper in `forward` that calls what is in the second.
# Without them, such a module has a forward of its own, and is left alone.
ACCELERATE_HOOK = _attribute("accelerate", "_hf_hook")
ACCELERATE_FORWARD = _attribute("accelerate", "_old_forward")
# The functions that a class names in the `use_kernelized_func` of Hugging Face's `kernels`.
KERNEL_FUNCTIONS = _attribute("kernels", "_kernel_funcs")
# The method that makes nn.DataParallel's shallow copies. Torch has no other way to make them.
REPLICATE = "_replicate_for_data_parallel" if hasattr(Module, "_replicate_for_data_parallel") else ""

if probe("torch.nn:Module._modules", lambda: _EMPTY._modules):

    def children(module: Module) -> Mapping[str, Any]:
        """By name, without the microsecond of `Module.__getattr__`."""
        return module._modules

else:

    def children(module: Module) -> Mapping[str, Any]:
        named = module.named_modules(remove_duplicate=False)
        return {name: child for name, child in named if name and "." not in name}


if probe("torch.nn:Module._parameters", lambda: _EMPTY._parameters):

    def own_parameters(module: Module) -> Mapping[str, Any]:
        """By name. One that a parametrization or an adapter computes is not among them."""
        return module._parameters

else:

    def own_parameters(module: Module) -> Mapping[str, Any]:
        return dict(module.named_parameters(recurse=False, remove_duplicate=False))


if probe("torch.nn:Module._buffers", lambda: _EMPTY._buffers):

    def own_buffers(module: Module) -> Mapping[str, Any]:
        return module._buffers

else:

    def own_buffers(module: Module) -> Mapping[str, Any]:
        return dict(module.named_buffers(recurse=False, remove_duplicate=False))


def forward_of(cls: type) -> Any:
    """TorchScript's classes raise for theirs, and get one that nothing recognises."""
    return getattr(cls, "forward", _unknown_forward)


def _unknown_forward(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError


def bare_copy(module: Module) -> Module:
    """With its class and plain attributes, and no parameters, buffers, submodules or hooks."""
    bare = object.__new__(type(module))
    Module.__init__(bare)
    vars(bare).update(vars(module) | vars(bare), training=module.training)
    return bare


_COMPILED_CALL = (
    "_compiled_call_impl"
    if probe("torch.nn:Module._compiled_call_impl", lambda: _EMPTY._compiled_call_impl)
    else ""
)


def is_compiled(module: Module) -> bool:
    """By TorchScript, `module.compile()`, or torch.compile of it or its forward. If unknown, it is."""
    if isinstance(module, ScriptModule):
        return True
    attributes = module.__dict__
    forward = attributes.get("forward") or type(module).forward
    is_wrapped = hasattr(getattr(forward, "__func__", forward), "_torchdynamo_orig_callable")
    return is_wrapped or not _COMPILED_CALL or attributes.get(_COMPILED_CALL) is not None


if probe("torch.nn:Module._forward_hooks", lambda: (_EMPTY._forward_hooks, _EMPTY._forward_pre_hooks)):

    def forward_hooks(module: Module) -> tuple[Mapping[int, Any], Mapping[int, Any]]:
        """Its own, before and after the call."""
        return module._forward_pre_hooks, module._forward_hooks

else:

    def forward_hooks(module: Module) -> tuple[Mapping[int, Any], Mapping[int, Any]]:
        return _hooks(module.register_forward_pre_hook), _hooks(module.register_forward_hook)


def _hooks(register: Any) -> Mapping[int, Any]:
    """The hooks beside which `register` puts one."""
    with register(lambda *_: None) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


_LINEAR_GLOBALS, _LINEAR_CODE = vars(linear), getattr(inspect.unwrap(Linear.forward), "__code__", None)


def is_linear(layer: object) -> bool:
    """Whether its class has torch's own forward of `Linear`, which a patch would wrap or replace."""
    forward = Linear.forward
    is_torchs = getattr(forward, "__globals__", None) is _LINEAR_GLOBALS and forward.__code__ is _LINEAR_CODE
    return is_torchs and getattr(type(layer), "forward", None) is forward


_CALL: Any = private("torch.nn:Module._wrapped_call_impl", None)
_CALL_BODY: Any = private("torch.nn:Module._call_impl", None)
_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_TABLES: list[Any] = [private(f"torch.nn.modules.module:_global{name}", None) for name in _TABLES]
_AFTER, _BEFORE, _BACKWARD, _BEFORE_BACKWARD = _GLOBAL_TABLES
_tables_in = itemgetter(*_TABLES)
_HAS_TABLES = probe("torch.nn:Module._backward_hooks", lambda: _tables_in(vars(_EMPTY)))
_LISTS_HOOKS = _HAS_TABLES and None not in _GLOBAL_TABLES


def are_linears(layers: Iterable[Any]) -> bool:
    """Whether calling each would do nothing but `F.linear`. A class is looked at once."""
    cls = None
    for layer in layers:
        if type(layer) is not cls:
            if not is_linear(layer) or has_hooks(layer):
                return False
            cls = type(layer)
        if "forward" in (own := layer.__dict__) or any(_tables_in(own)):
            return False
    return True


def submodules(module: Module, names: Sequence[str]) -> list[Any]:
    """Attributes that no base class has, with a None unless all are children. It saves `__getattr__`."""
    cls = type(module)
    is_plain = cls.__getattr__ is _GETATTR and cls.__getattribute__ is object.__getattribute__
    if is_plain and module.__dict__.keys().isdisjoint(names) and cls.__dict__.keys().isdisjoint(names):
        return [*map(children(module).get, names)]
    return [None]


def hooks_of(module: Module) -> list[object]:
    """Its own, of every kind. If they cannot be listed, there is one."""
    tables = _tables_in(module.__dict__) if _LISTS_HOOKS else [{0: object()}]
    return [hook for table in tables for hook in table.values()] if any(tables) else []


def hooks_below(module: Module) -> Iterator[object]:
    """The global hooks, and those of the modules inside this one. If they cannot be listed, there is one."""
    tables = [vars(each).get(name) for each in module.modules() if each is not module for name in _TABLES]
    tables += _GLOBAL_TABLES if _LISTS_HOOKS else [{0: object()}]
    return (hook for table in tables if table for hook in table.values())


if _LISTS_HOOKS and None not in (_CALL, _CALL_BODY):

    def has_hooks(module: Module) -> bool:
        """Whether calling the module would run anything besides its forward."""
        if is_dynamo_compiling():  # It guards only what is read as an attribute.
            for name in _TABLES:
                if getattr(module, name):
                    return True
            return is_watched(type(module))
        if any(_tables_in(module.__dict__)) or any(_GLOBAL_TABLES):
            return True
        cls = type(module)
        return (cls.__call__ is not _CALL or cls._call_impl is not _CALL_BODY) and is_watched(cls)

    def is_watched(cls: type[Module]) -> bool:
        """Whether global hooks, or a call that is not torch's own, run code around the class's forward."""
        if _AFTER or _BEFORE or _BACKWARD or _BEFORE_BACKWARD:
            return True
        if not is_dynamo_compiling() and cls.__call__ is _CALL and cls._call_impl is _CALL_BODY:
            return False
        return not is_compiling() or cls.__call__ is not Module.__call__  # Export patches every call.

else:

    def has_hooks(module: Module) -> bool:
        return True

    def is_watched(cls: type[Module]) -> bool:
        return True
