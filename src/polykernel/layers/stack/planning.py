"""The forward of the module that holds a list of transformers' layers."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_compiling

from ..binding import can_wrap
from ..linear.planning import adopt_if_changed
from ..record import Record
from ..rewrite import Wrapper
from .offload import offloading
from .replays import replaying, with_graphs


def plan_stacks(plans: Mapping[nn.Module, Record]) -> None:
    for module, plan in plans.items():
        layers = layers_of(module)
        has_kernels = any(plans[each].recipe for layer in layers for each in layer.modules())
        if has_kernels and can_wrap(module, plan):
            plan.wrap(_STACK)
            for layer in layers if all(can_wrap(layer, plans[layer]) for layer in layers) else ():
                plans[layer].wrap(_LAYER)


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Those that transformers can checkpoint."""
    lists = (child for child in module.children() if isinstance(child, nn.ModuleList))
    return [layer for layers in lists for layer in layers if hasattr(type(layer), "gradient_checkpointing")]


def _training(forward: Callable[..., Any]) -> Callable[..., Any]:
    def train(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (self.training and is_grad_enabled()):
            return forward(self, *args, **kwargs)
        record, layers = self.__dict__["_polykernel"], layers_of(self)
        if layers and "peft_config" not in self.__dict__:  # TRL's trainers call the decoder, not the model.
            parts = (each for child in layers[-1].children() for each in (child, *child.children()))
            adopt_if_changed(self, [*map(id, parts)])
        with with_graphs(record, layers), offloading(self, record, layers, dict(enumerate(args)) | kwargs):
            return forward(self, *args, **kwargs)

    return train


_STACK, _LAYER = Wrapper(_training, is_inside=False), Wrapper(replaying, is_inside=True)
