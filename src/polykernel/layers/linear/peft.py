"""What a call of one of PEFT's LoRA layers would compute now."""

import sys
from typing import Any

import torch
from torch import nn

from ..._compat.adapters import adapters_switched_on
from ..._compat.modules import are_linears, bare_copy, children, has_hooks, own_parameters
from ..._compat.subclasses import isolated
from ...ops.lora import Adapter
from ...runtime.program import PLAIN_TENSORS

_CLASSES = {"peft.tuners.lora.layer": "Linear", "peft.tuners.lora.bnb": "Linear4bit"}
WATCHED = "it, or a layer inside it, has a hook or a forward of its own"
_VARIANT = "its adapter is a variant of LoRA, such as DoRA"
_UNMERGES = "the call first has to unmerge its adapters"
_UNUSUAL = "its adapter is not two plain linear layers and a dropout"
_UNCONFIRMED = "its class does not compute plain LoRA"
_DROPOUTS = {nn.Dropout: nn.Dropout.forward, nn.Identity: nn.Identity.forward}
_CONFIRMED: dict[object, bool] = {}


def is_lora(layer: object) -> bool:
    """Whether its class has PEFT's own forward, which a patch would wrap or replace."""
    names = getattr(forward := getattr(type(layer), "forward", None), "__globals__", {})
    if (name := _CLASSES.get(home := names.get("__name__", ""))) is None:
        return False
    return getattr(getattr(sys.modules.get(home), name, None), "forward", None) is forward


def runs_our_forward(layer: nn.Module) -> bool:
    own = layer.__dict__
    ours = getattr(own.get("_polykernel"), "function", None)
    return ours is not None and getattr(own.get("forward"), "__func__", None) is ours


def is_watched(layer: nn.Module) -> bool:
    """Whether a call runs anything but its class's forward, or ours in its place."""
    return has_hooks(layer) or ("forward" in layer.__dict__ and not _runs_built_ins(layer))


def _runs_built_ins(layer: nn.Module) -> bool:
    """A mapped kernel is installed as ours are, and may compute anything."""
    return runs_our_forward(layer) and all(each.built_in for each in layer.__dict__["_polykernel"].outcomes)


def has_dropout(layer: nn.Module) -> bool:
    dropouts = children(layer).get("lora_dropout")
    return dropouts is not None and any(each.training and getattr(each, "p", 0) for each in dropouts.values())


def lora_parts(layer: Any) -> tuple[nn.Module, tuple[Adapter, ...]] | str:
    """The base layer and the adapters that apply, or the reason why the layer has to be called."""
    return WATCHED if is_watched(layer) else parts_in_forward(layer)


def parts_in_forward(layer: Any) -> tuple[nn.Module, tuple[Adapter, ...]] | str:
    if (is_confirmed := _CONFIRMED.get(code := type(layer).forward.__code__)) is None:
        is_confirmed = _CONFIRMED[code] = _computes_lora(layer)
    return _parts(layer) if is_confirmed else _UNCONFIRMED


def _parts(layer: Any) -> tuple[nn.Module, tuple[Adapter, ...]] | str:
    own, inside = layer.__dict__, children(layer)
    if layer.disable_adapters or layer.merged:
        return _UNMERGES if layer.disable_adapters and layer.merged else (inside["base_layer"], ())
    downs, adapters = children(inside["lora_A"]), []
    for name in layer.active_adapters:
        if (down := downs.get(name)) is None:
            continue
        if name in own.get("lora_variant", ()) or own["use_dora"].get(name):
            return _VARIANT
        up, dropout = children(inside["lora_B"])[name], children(inside["lora_dropout"])[name]
        if not are_linears((down, up)) or has_hooks(dropout) or "forward" in dropout.__dict__:
            return WATCHED
        first: Any = own_parameters(down)
        second: Any = own_parameters(up)
        settings = dropout.__dict__
        share = settings.get("p", 0.0) if settings["training"] else 0.0
        adapter: Any = Adapter(
            first.get("weight"), second.get("weight"), second.get("bias", False), own["scaling"][name], share
        )
        if (
            type(adapter.down) not in PLAIN_TENSORS
            or type(adapter.up) not in PLAIN_TENSORS
            or not (adapter.bias is None or type(adapter.bias) in PLAIN_TENSORS)
            or first.get("bias", False) is not None
            or type(adapter.scale) not in (float, int)
            or _DROPOUTS.get(type(dropout)) is not type(dropout).forward
            or settings.get("inplace")
            or not 0 <= share < 1
        ):
            return _UNUSUAL
        adapters.append(adapter)
    return inside["base_layer"], tuple(adapters)


def _computes_lora(layer: Any) -> bool:
    """By numbers, on a small copy with two adapters."""
    with isolated(), torch.no_grad():
        generator, small = torch.Generator("cpu").manual_seed(0), bare_copy(layer)

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

        def new_linear(inputs: int, outputs: int) -> nn.Linear:
            made = nn.Linear(inputs, outputs, bias=False, device="meta")
            made.weight = nn.Parameter(random(outputs, inputs))
            return made

        scales, x = {"a": 0.5, "b": 3.0}, random(2, 3, 8)
        vars(small).pop("forward", None)
        vars(small).update(scaling=scales, lora_variant={}, use_dora=dict.fromkeys(scales, False))
        vars(small).update(adapters_switched_on([*scales]))
        small.base_layer = new_linear(8, 6)
        small.lora_A = downs = nn.ModuleDict({name: new_linear(8, 2) for name in scales})
        small.lora_B = ups = nn.ModuleDict({name: new_linear(2, 6) for name in scales})
        small.lora_dropout = nn.ModuleDict({name: nn.Tanh() for name in scales})  # It shows where dropout is.
        expected = sum(
            (ups[name](downs[name](x.tanh())) * scales[name] for name in scales), small.base_layer(x)
        )
        try:
            return bool(torch.allclose(type(layer).forward(small, x), expected))
        except (AttributeError, KeyError, RuntimeError, TypeError):
            return False
