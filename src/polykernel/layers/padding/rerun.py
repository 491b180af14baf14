"""Running a call again with its pads, on a plain copy of the model as it was."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._compat.attention import checkpoint_without_reentry
from ..._compat.many_modules import modules_in, parameter_tables
from ..._compat.modules import own_buffers, own_parameters
from ..._compat.subclasses import without_subclass_hooks
from ..._compat.versions import version_of
from ..calls import is_ordinary
from ..linear.bitsandbytes import is_4bit
from .copies import adapter_dropouts, plain_copies

_COMPARED_TOKENS = 64
# They differ in how they draw dropout, and only one has second derivatives.
_SDPA_KERNELS: dict[SDPBackend, Callable[[], bool]] = {
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}


class Rerun:
    """`settings` are the plain attributes that each of the `modules` has now, and may not have later."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        settings: Sequence[Mapping[str, Any]],
        given: Mapping[str, Any],
        layer: nn.Module,
        device: torch.device,
    ) -> None:
        # Its attributes outlive the model, and are all that a copy needs.
        self._class, self._attributes = type(modules[0]), vars(modules[0])
        self._settings, self._device = settings, device
        # The caller may reuse its buffers.
        self._given = {name: x.clone() if isinstance(x, Tensor) else x for name, x in given.items()}
        self._parameters = [
            (place, name, _reference(each))
            for place, table in enumerate(parameter_tables(modules))
            if table
            for name, each in table.items()
            if each is not None
        ]
        self._versions = self._versions_now()
        # Any step moves a trained matrix, and fused optimizers leave version counters alone.
        matrices = [each for each in filter(is_ordinary, layer.parameters()) if each.dim() > 1]
        matrices = matrices or [*filter(is_ordinary, modules[0].parameters())]  # The layer's are quantised.
        watched = ([each for each in matrices if each.requires_grad] or matrices)[-1]
        self._watched, self._sample = _reference(watched), _sample_of(watched).clone()
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._generators = _random_states(device)
        self._kernels = [kernel for kernel, is_enabled in _SDPA_KERNELS.items() if is_enabled()]

    def variables(self) -> list[Tensor]:
        """The inputs and parameters that have a gradient."""
        return [x for x in self._tensors().values() if x.requires_grad]

    def _tensors(self) -> dict[int, Tensor]:
        """The inputs and parameters, by id."""
        values = *self._given.values(), *(reference() for *_, reference in self._parameters)
        return {id(x): x for x in values if isinstance(x, Tensor)}

    def _versions_now(self) -> list[object] | None:
        try:
            with without_subclass_hooks():
                return [version_of(reference()) for _, _, reference in self._parameters]  # type: ignore[arg-type]
        except (AttributeError, RuntimeError):  # One is gone, or was made in inference mode.
            return None

    def _modules(self) -> list[nn.Module]:
        vars(model := object.__new__(self._class)).update(self._attributes)
        return modules_in(model)

    def output(self) -> Any:
        """The model's, with a graph if gradients are on. None if the weights have changed."""
        now, then = self._watched(), self._sample
        is_alike = now is not None and (now.device, now.dtype) == (then.device, then.dtype)
        return self._run(self._tensors()) if is_alike and _sample_of(now).equal(then) else None  # type: ignore[arg-type]

    def logits(self, first: Tensor, kept: Tensor) -> Tensor | None:
        """None if the weights have changed. `first` are the call's own, and hold at the positions `kept`."""
        with torch.no_grad():
            if (output := self.output()) is None or (again := output["logits"]).shape != first.shape:
                return None
            positions = kept.nonzero()[:: max(1, int(kept.sum()) // _COMPARED_TOKENS)].T.unbind()
            theirs, ours = (x[positions].flatten(1).to(again.device, torch.float32) for x in (again, first))
            errors = (theirs - ours).norm(dim=1) / ours.norm(dim=1).clamp(min=1e-30)
        # The median, since a near tie in a router may fall the other way for a few tokens.
        is_same = bool(errors.median() <= (1e-3 if self._is_exact() else 0.5))
        is_same = is_same or (self._has_other_dropout() and self._versions == self._versions_now())
        return again if is_same else None

    def _is_exact(self) -> bool:
        """Adapters are often in fp32 where the model is not."""
        has_tf32 = self._device.type != "cpu" and cuda.matmul.fp32_precision == "tf32"
        is_narrow = any(
            x.is_floating_point() and x.itemsize < 4 for x in self._tensors().values() if x.dim() > 1
        )
        return not (self._autocast[1] or has_tf32 or is_narrow or any(map(is_4bit, self._modules())))

    def _has_other_dropout(self) -> bool:
        """Whether adapters drew random numbers in the call, so that no second run need agree with it."""
        then = dict(zip(modules := self._modules(), self._settings, strict=True))
        return any(then[each]["training"] and then[each].get("p", 1) for each in adapter_dropouts(modules))

    def gradients(self, variables: Sequence[int], grad: Tensor) -> Sequence[Tensor | None]:
        """Of the tensors with those ids. They stay out of this graph, so that their hooks fire once."""
        creates_graph = torch.is_grad_enabled()
        tensors = self._tensors()
        with torch.enable_grad():
            aliases = {
                key: tensors[key].view_as(tensors[key])
                if creates_graph
                else tensors[key].detach().requires_grad_()
                for key in variables
            }
            if (output := self._run(aliases)) is None:
                raise RuntimeError(
                    "kernelize dropped the pads, and needs the model unchanged for their logits' gradient"
                )
            again = output["logits"]
            return torch.autograd.grad(
                again, [*aliases.values()], grad.to(again), create_graph=creates_graph, allow_unused=True
            )

    def _run(self, aliases: Mapping[int, Tensor]) -> Any:
        if len(modules := self._modules()) != len(self._settings):
            return None
        copies = [*plain_copies(modules).values()]
        for module, copy, settings in zip(modules, copies, self._settings, strict=True):
            vars(copy).update(settings)
            own_parameters(copy).update(dict.fromkeys(own_parameters(module)))  # type: ignore[attr-defined]
            buffers = {
                name: x if x is None or x.dim() > 1 else x.clone() for name, x in own_buffers(module).items()
            }
            own_buffers(copy).update(buffers)  # type: ignore[attr-defined]
            checkpoint_without_reentry(copy)
            if is_4bit(copy):  # Without gradients, it would repack the weight that it shares with the model.
                vars(copy)["support_avx512bf16_for_cpu"] = False
        for place, name, reference in self._parameters:
            if (parameter := reference()) is None:
                return None
            table: Any = own_parameters(copies[place])
            if not (is_ordinary(parameter) or parameter.requires_grad):
                table[name] = parameter  # A quantised one has its scales as attributes.
            else:
                table[name] = aliases[id(parameter)] if id(parameter) in aliases else parameter.detach()
        given = {name: aliases.get(id(x), x) for name, x in self._given.items()}
        if inspect.signature(self._class.forward).parameters["labels"].default is None:
            del given["labels"]  # The loss would take more memory than the logits.
        with (
            _drawing_from(self._generators, self._device),
            torch.autocast(self._device.type, *self._autocast),
            sdpa_kernel(self._kernels),
        ):
            return copies[0].forward(**given)


def _reference(tensor: Tensor) -> Callable[[], Tensor | None]:
    """What `functional_call` has put in a parameter's place may have no other owner."""
    is_parameter = type(tensor) is nn.Parameter or isinstance(tensor, nn.Parameter)  # The second is slow.
    return weakref.ref(tensor) if is_parameter else lambda: tensor


def _sample_of(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:4096]


def _random_states(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


@contextmanager
def _drawing_from(states: list[Tensor], device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.set_rng_state(states[0])
        for state in states[1:]:
            torch.get_device_module(device).set_rng_state(state, device)
        yield
