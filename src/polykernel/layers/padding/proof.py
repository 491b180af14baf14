"""Proving by numbers that a model's tokens meet only in attention.

Its twin takes a small batch twice, with and without the pads. Each layer gets fresh random input, so that a
difference neither fades nor grows, and has an owner. What a small batch cannot show, such as a threshold on
a position, is refused by the operators that it takes.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modes import TorchDispatchMode
from ..._compat.modules import own_buffers
from ..._compat.versions import version_of
from ...recognize.formulas import Refusal
from ..attention.masks import CURRENT, Batch, Mask
from ..attention.packing import Packing
from ..attention.recognition import is_dynamic_cache
from .arguments import CallForm
from .layer import Drop, Form, tensors_in
from .positions import IGNORED, kept_positions
from .twin import Twin

# Its sizes and counts are primes, so that a tensor's shape tells where the tokens are.
_MASK = ("11111111111", "11111110000", "00001111111", "11011001111", "11110000000")
_ROWS, _LENGTH = len(_MASK), len(_MASK[0])
_TOLERANCE = 1e-4
_RANDOM = {"bernoulli", "bernoulli_", "uniform_", "normal_", "rand", "randn"}
_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk", "kthvalue", "median"}
_EXTREMES = {"max", "min", "amax", "amin", "argmax", "argmin"}
# Of integers, as in `one_hot` and in counting the tokens of each expert, these only steer a loop.
_SUMS = {"aminmax", "sum", "mean", "var", "std", "var_mean", "logsumexp", "prod", "_softmax", "_log_softmax"}


@dataclass(frozen=True)
class Proof:
    forms: Mapping[int, tuple[Form, ...]]  # By each layer's place in `model.modules()`.
    outputs: frozenset[str]  # Those that have the batch's positions.
    is_causal: bool
    is_sdpa: bool
    has_dropout: bool
    is_random: bool


def prove(model: nn.Module, call: CallForm) -> Proof | str:
    """Or the reason why the pads must stay."""
    try:
        with _on_the_host():
            return _Trial(model, call).prove()
    except Refusal as refusal:
        return str(refusal)
    except Exception as error:  # Whatever the model's code raises.
        message = str(error).partition("\n")[0][:100]
        return f"a trial on a small batch raised {type(error).__name__}: {message}"


@contextmanager
def _on_the_host() -> Iterator[None]:
    before = CURRENT.batch
    try:
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        CURRENT.batch = before


class _Trial(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, model: nn.Module, call: CallForm) -> None:
        super().__init__()
        self._twin, self._call = Twin(model), call
        self._names = {module: name for name, module in self._twin.model.named_modules()}
        self._real = torch.tensor([[*map(int, row)] for row in _MASK]).bool()
        self._kept = kept_positions(self._real, [], first=call.zeroes, whole_rows=True)
        self._inputs = _inputs(self._twin.model, call, self._real)
        self._forms: dict[nn.Module, tuple[Form, ...]] = {}
        self._masks: list[Mask] = []
        self._seen: list[tuple[str, Tensor]] = []
        self._layer: nn.Module = self._twin.model
        self._packing: Packing | None = None
        self._stacks = [
            each
            for each in self._twin.modules
            if isinstance(each, nn.ModuleList) and self._twin.layers & {*each}
        ]
        self._generator, self._is_random = torch.Generator(), False
        self._called: set[nn.Module] = set()
        for layer in {layer for stack in self._stacks for layer in stack}:
            layer.register_forward_pre_hook(self._before, with_kwargs=True)
            layer.register_forward_hook(self._after)

    def prove(self) -> Proof:
        _refuse_capacity(self._twin.modules)
        state = [(module, _state_of(module)) for stack in self._stacks for module in stack.modules()]
        expected, seen = self._run(None)
        if changed := next((module for module, before in state if _state_of(module) != before), None):
            raise Refusal(f"{self._names[changed]} keeps something of its input")
        for module in self._twin.modules:
            if any(_axis_of(each) for each in vars(module).values() if isinstance(each, Tensor)):
                raise Refusal(f"{self._names[module] or 'it'} keeps a tensor with every position")
        self._packing, drop = Packing(self._kept, self._real.device), Drop(self._forms, has_dropout=True)
        try:
            actual, seen_packed = self._run(
                Batch(self._inputs["attention_mask"], self._real, self._packing, drop)
            )
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise Refusal(f"{self._names[self._layer] or 'it'} needs the batch's shape") from error
        self._require_whole_stacks()
        for (reason, padded), (_, packed) in zip(seen, seen_packed, strict=True):
            self._require_same(packed, padded, reason)
        outputs = frozenset(self._outputs_with_positions(actual, expected))
        layouts = [mask.meaning.layout for mask in self._masks]
        places = {
            index: self._forms[each] for index, each in enumerate(self._twin.modules) if each in self._forms
        }
        is_causal, is_sdpa = (
            all(each.sees.causal for each in layouts),
            all(each.dtype == torch.bool for each in layouts),
        )
        return Proof(places, outputs, is_causal, is_sdpa, drop.drew_dropout, self._is_random)

    def _run(self, batch: Batch | None) -> tuple[Any, list[tuple[str, Tensor]]]:
        self._generator.manual_seed(0)
        self._seen, CURRENT.batch = [], batch
        with self:
            return self._twin.model(**self._inputs), self._seen

    def _before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._layer, tensors, name = layer, [*tensors_in(args, kwargs)], self._names[layer]
        self._called.add(layer)
        (place, hidden), masks = (
            tensors[0],
            [each for _, each in tensors if type(each) is Mask and each.meaning.batch],
        )
        self._seen.append((f"its tokens meet before {name}", hidden.clone()))
        if masks and layer in self._twin.layers:
            if len(masks) > 1 or masks[0].made is not None:
                raise Refusal(f"{name} gets several masks, or one that the model has worked on")
            if any(
                hasattr(each, "get_seq_length") and not is_dynamic_cache(each)
                for each in (*args, *kwargs.values())
            ):
                raise Refusal(f"{name} has a cache of its own kind")
            self._masks += masks
            self._forms[layer] = tuple(_form_of(name, *each) for each in tensors)
        generator = torch.Generator().manual_seed(len(self._seen))
        # Alike tokens go to the same experts, and so fill any capacity.
        fresh = torch.randn(hidden.shape, generator=generator) * 0.3 + torch.randn(
            hidden.shape[-1], generator=generator
        )
        if isinstance(place, str):
            return args, kwargs | {place: fresh.to(hidden.dtype)}
        return (*args[:place], fresh.to(hidden.dtype), *args[place + 1 :]), kwargs

    def _after(self, layer: nn.Module, args: Any, output: Any) -> None:
        hidden, self._layer = output[0] if isinstance(output, (tuple, list)) else output, self._twin.model
        if self._packing is not None and self._packing.has_dense_mask:
            raise Refusal(f"{self._names[layer]} works on its mask outside the attention interface")
        self._seen.append((f"its tokens meet outside attention, in {self._names[layer]}", hidden.clone()))
        # However little the loss makes of a dropped position, it is then NaN.
        if self._packing is None and not self._call.zeroes and (axis := _axis_of(hidden)):
            hidden.movedim((axis - 1, axis), (0, 1))[~self._kept] = torch.nan

    def _require_whole_stacks(self) -> None:
        if not self._forms:
            raise Refusal("its layers get no plain mask from transformers' mask interface")
        for stack in self._stacks:
            others = [layer for layer in stack if layer in self._called and layer not in self._forms]
            if others and any(layer in self._forms for layer in stack):
                raise Refusal(f"{self._names[others[0]]} has no attention, or a mask of another kind")

    def _require_same(self, actual: Tensor, expected: Tensor, reason: str) -> None:
        if actual.shape == expected.shape and (axis := _axis_of(actual)):
            actual, expected = (x.movedim((axis - 1, axis), (0, 1))[self._kept] for x in (actual, expected))
        if (
            actual.shape != expected.shape
            or not (actual.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm()
        ):
            raise Refusal(reason)

    def _outputs_with_positions(self, actual: Any, expected: Any) -> Iterator[str]:
        for name, ours in actual.items():
            theirs, reason = expected[name], f"its {name} would show that the pads were dropped"
            if is_dynamic_cache(ours):
                if _shapes_in(ours) != _shapes_in(theirs):
                    raise Refusal(reason)
            elif isinstance(ours, Tensor):
                self._require_same(ours, theirs, reason)
                # The logits follow the loss. No other output can be made again when it is read.
                may_differ = self._call.zeroes or name == "logits"
                if not ours.isfinite().all() or (_axis_of(ours) and not (may_differ and _axis_of(ours) == 1)):
                    raise Refusal(reason)
                if _axis_of(ours):
                    yield name
            elif ours is not None and not hasattr(ours, "self_attention_cache"):
                raise Refusal(reason)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if "c10d" in func.namespace:  # The other ranks would not join in.
            raise Refusal("it communicates with other processes")
        if name in _RANDOM and kwargs.get("generator") is None:  # The process's generator is not ours to use.
            func, kwargs, self._is_random = func.overloadpacket, kwargs | {"generator": self._generator}, True
        elif (
            torch.Tag.nondeterministic_seeded in func.tags
            and "attention" not in name
            and "generator" not in kwargs
        ):
            raise Refusal(f"it draws random numbers with {name}")
        if (result := self._twin.gemm(func, args)) is None:
            result = func(*args, **kwargs)
        if (packing := self._packing) is not None and packing.in_layer:
            where = partial("{} {}".format, self._names[self._layer])
            if name == "arange" and len(result) and len(result) % packing.count == 0:
                raise Refusal(where("counts its tokens"))
            if name == "convolution":
                raise Refusal(where("has a convolution"))
            reduces = name in _SCANS or name in _EXTREMES or (name in _SUMS and args[0].is_floating_point())
            if reduces and any(n and n % packing.count == 0 for n in _reduced_sizes(name, args, kwargs)):
                raise Refusal(where(f"takes a {name.strip('_')} over its tokens"))
        return result


def _inputs(model: Any, call: CallForm, real: Tensor) -> dict[str, Any]:
    config = model.config.get_text_config()
    pad = getattr(config, "pad_token_id", None)
    tokens = (torch.arange(_ROWS * _LENGTH).view(_ROWS, _LENGTH) % 7 + 10).masked_fill(
        ~real, pad if type(pad) is int and pad >= 0 else 0
    )
    inputs = {"attention_mask": real.long(), **dict(call.options), "return_dict": True}
    if "inputs_embeds" in call.tensors:
        inputs["inputs_embeds"] = model.get_input_embeddings()(tokens)
    if "input_ids" in call.tensors:
        inputs["input_ids"] = tokens
    if "labels" in call.tensors:
        is_labelled = real & real.roll(1, 1)  # No pad's prediction has a label.
        inputs["labels"] = (tokens % 2).masked_fill(~is_labelled, IGNORED)
    if "position_ids" in call.tensors or call.position_axes:
        inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0).expand(*call.position_axes, -1, -1)
    if "token_type_ids" in call.tensors:
        inputs["token_type_ids"] = torch.zeros_like(tokens)
    if "decoder_input_ids" in call.tensors:
        inputs["decoder_input_ids"] = tokens[:, :3]
    return inputs


def _axis_of(tensor: Tensor) -> int | None:
    """That of the tokens, if it has the rows too."""
    return next(
        (axis for axis in range(1, tensor.dim()) if tensor.shape[axis - 1 : axis + 1] == (_ROWS, _LENGTH)),
        None,
    )


def _form_of(layer: str, name: int | str, tensor: Tensor) -> Form:
    if type(tensor) is Mask:
        return Form(name, (), None, is_mask=True)
    axes = [axis for axis, size in enumerate(tensor.shape) if size == _LENGTH]
    if len(axes) > 1:
        raise Refusal(f"{layer} gets a bias or a second mask for each pair of tokens")
    return Form(name, tuple(tensor.shape), next(iter(axes), None))


def _reduced_sizes(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
    x, place = args[0], 2 if name in ("topk", "kthvalue") else 1
    dims = kwargs.get(
        "dim", args[place] if len(args) > place else -1 if name in ("sort", "topk", "kthvalue") else None
    )
    if isinstance(dims, Tensor) or not x.dim():  # The larger of two tensors.
        return []
    return (
        [*x.shape]
        if dims in (None, [])
        else [x.shape[dim] for dim in ([dims] if type(dims) is int else dims)]
    )


def _refuse_capacity(modules: Sequence[nn.Module]) -> None:
    """A fixed one may be more than the small batch has."""
    for module in modules:
        for name, value in vars(module).items():
            if "capacity" in name and type(value) in (int, float) and value > 0:
                raise Refusal(f"{type(module).__name__} has a capacity ({name}), which pads use up too")


def _state_of(module: nn.Module) -> list[Any]:
    values = *vars(module).values(), *own_buffers(module).values()
    return [
        (
            id(each),
            version_of(each) if isinstance(each, Tensor) else len(each) if type(each) in (list, dict) else 0,
        )
        for each in values
    ]


def _shapes_in(cache: Any) -> list[Any]:
    return [
        [each.shape for each in vars(layer).values() if isinstance(each, Tensor)] for layer in cache.layers
    ]
