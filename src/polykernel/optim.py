"""Optimizers that take torch's arguments and state, and update all tensors in one launch."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from hashlib import blake2s
from math import inf
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from ._compat.optimizers import is_flat_shard
from ._compat.tensors import add_to_each
from .ops._context import backend_for, runs_directly
from .ops._shards import is_distributed, local
from .ops.adamw import adamw_step, factors
from .ops.adamw.norm import global_norm, split_of
from .ops.adamw.reference import Moments
from .runtime import backends
from .runtime.program import PLAIN_TENSORS

__all__ = ["AdamW"]

_Update = tuple[Tensor, Tensor, dict[str, Tensor]]  # A parameter, its gradient and its state.
_ONLY_TORCHS = ("capturable", "differentiable")
_OPTIONS = ("fused", "foreach", "amsgrad", "maximize", "lr", "eps", "weight_decay", "decoupled_weight_decay")
_OWN = ("max_grad_norm", "stochastic_rounding")


class _Scaling(NamedTuple):
    """What a step does to every gradient. The last two are GradScaler's, for torch's fused kernel."""

    scale: Tensor | None
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with one launch for each group's tensors of one dtype and device.

    With `max_grad_norm`, a step uses the gradients as `clip_grad_norm_` would leave them, without changing
    `.grad`, and sets `grad_norm` to their norm over all groups and shards. `math.inf` only measures.
    With `stochastic_rounding`, bf16 weights and their moments round up or down at random, without bias.
    Neither is in the `state_dict`, so a checkpoint does not change them.

    Arithmetic is fp32 and each result is rounded once, as with torch's `fused=True`. torch's own code updates
    what no kernel serves, and groups that are `capturable` or `differentiable`.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> weight.grad = torch.tensor([3.0, -4.0])
    >>> optimizer = AdamW([weight], lr=0.1, weight_decay=0.0, max_grad_norm=1.0)
    >>> optimizer.step()
    >>> weight.detach(), optimizer.grad_norm
    (tensor([0.9000, 1.1000]), tensor(5.))
    """

    # For one that is made without `__init__`: a trainer's, or an older pickle.
    max_grad_norm: float | None = None
    stochastic_rounding = False
    grad_norm: Tensor | None = None
    _seed = 0
    _next_scale: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        _check_options(max_grad_norm, stochastic_rounding)
        self.max_grad_norm, self.stochastic_rounding = max_grad_norm, stochastic_rounding
        self._seed = torch.initial_seed() % 2**63
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in (*_OWN, "_seed")}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for name in (
            name for name in _OWN if name in param_group and param_group[name] != getattr(self, name)
        ):
            warnings.warn(f"a group's {name} is ignored; pass it to AdamW, for all groups", stacklevel=2)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        is_torchs = self.max_grad_norm is None and self._next_scale is None and not self.stochastic_rounding
        # A graph would hold one step's seed, and torch.compile drops writes to an optimizer's attributes.
        if not is_torchs and torch.compiler.is_compiling():
            return torch.compiler.disable(self._step_groups)(closure)
        return self._step_groups(closure)

    def _step_groups(self, closure: Callable[[], Any] | None) -> Any:
        _check_options(self.max_grad_norm, self.stochastic_rounding)  # They may have been assigned since.
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            updates = [self._updates(group) for group in self.param_groups]
            if (scaling := self._scaling(updates)) is not None:
                for number, found in enumerate(updates):
                    if found:
                        self._step_group(number, found, scaling)
        return loss

    def _updates(self, group: dict[str, Any]) -> list[_Update]:
        updates = []
        for param in group["params"]:
            if (grad := param.grad) is not None:
                if grad.is_sparse:
                    raise RuntimeError("AdamW does not support sparse gradients; use torch.optim.SparseAdam")
                if type(grad) is not Tensor and is_distributed(grad) and grad.placements != param.placements:
                    grad = grad.redistribute(placements=param.placements)
                if not (state := self.state[param]):
                    state.update(_initial_state(group, param))
                updates.append((param, grad, state))
        if updates:
            _refuse_capture(group, updates[0][0])
        if self.stochastic_rounding:
            _refuse_rounding_to_nearest(group, updates)
        return updates

    def _clip_next_step(
        self, grads: list[Tensor], max_norm: float, grad_scale: Tensor | None = None
    ) -> Tensor:
        """Returns the norm. A trainer, which logs that before it steps, calls this by itself."""
        with torch.no_grad():
            norm = global_norm(grads)
            self.grad_norm = norm = norm if grad_scale is None else norm / grad_scale.to(norm.device)
            self._next_scale = None if max_norm == inf else (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
        return norm

    def _scaling(self, updates: list[list[_Update]]) -> _Scaling | None:
        """None if the step is to be skipped."""
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if self.max_grad_norm is not None:
            if any(is_flat_shard(param) for group in self.param_groups for param in group["params"]):
                raise ValueError(
                    "max_grad_norm cannot see FSDP1's other shards; use the model's clip_grad_norm_"
                )
            grads = {id(param): grad for found in updates for param, grad, _ in found}
            self._clip_next_step([*grads.values()], self.max_grad_norm, grad_scale)
        if (scale := self._next_scale) is not None:
            self._next_scale = None
        if found_inf is None and grad_scale is None:
            return _Scaling(scale)
        if scale is not None:
            grad_scale = scale.reciprocal() if grad_scale is None else grad_scale / scale.to(grad_scale)
        if not self.stochastic_rounding and all(map(_is_fused, self.param_groups, updates)):
            return _Scaling(None, None if grad_scale is None else grad_scale.float(), found_inf)
        # Our kernels count their steps on the host, so here it waits, as GradScaler does without `fused`.
        return None if found_inf else _Scaling(None if grad_scale is None else grad_scale.reciprocal())

    def _step_group(self, number: int, updates: list[_Update], scaling: _Scaling) -> None:
        group = self.param_groups[number]
        # torch's fused kernel reads these numbers on the device.
        on_device = group["fused"] and any(
            isinstance(x, Tensor) and not x.is_cpu for x in (group["lr"], *group["betas"])
        )
        is_scaled = scaling.found_inf is not None or scaling.grad_scale is not None
        prefers_torch = on_device or is_scaled or not runs_directly(())
        if _why_only_torch(group, updates) or (prefers_torch and not self.stochastic_rounding):
            return _step_with_torch(group, updates, scaling)
        for (device, dtype, split, _), batch in _batches(updates).items():
            is_random = self.stochastic_rounding and dtype == torch.bfloat16
            if split == "other" or not (is_random or _has_kernel(device, dtype)):
                _step_with_torch(group, batch, scaling)
                continue
            scale = None if scaling.scale is None else scaling.scale.to(device, torch.float32)
            for (count, *_), part in _launches(batch, on_shards=split is not None).items():
                seed = self._seed_for(number, part[0][0], count, split) if is_random else None
                _step_with_kernel(group, part, count + 1, scale, seed, on_shards=split is not None)
        return None

    def _seed_for(self, number: int, first: Tensor, count: float, split: Any) -> int:
        """For one launch. It follows from the checkpoint, and replicas agree on it."""
        group = self.param_groups[number]
        # Ranks may be seeded differently, and to ask the others would hang unless each has this optimizer.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        seed = 0 if has_ranks else group.get("rounding_seed", self._seed)
        # torch.distributed.checkpoint steps at a rate of 0, and then asks a checkpoint for the keys it sees.
        if not has_ranks and group["lr"]:
            group["rounding_seed"] = seed
        place = next(index for index, param in enumerate(group["params"]) if param is first)
        coordinate = split and split[0].get_coordinate()
        shard = [coordinate[axis] for axis in split[1]] if coordinate else []
        digest = blake2s(repr((seed, number, place, int(count), shard)).encode(), digest_size=4).digest()
        return int.from_bytes(digest, "little") >> 1


def _check_options(max_grad_norm: float | None, stochastic_rounding: bool) -> None:
    if max_grad_norm is not None:
        if isinstance(max_grad_norm, bool) or not isinstance(max_grad_norm, Real):
            raise TypeError(f"max_grad_norm must be a number or None; got {max_grad_norm!r}")
        if not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping; got {max_grad_norm}")
    if not isinstance(stochastic_rounding, bool):
        raise TypeError(f"stochastic_rounding must be True or False; got {stochastic_rounding!r}")


def _batches(updates: list[_Update]) -> dict[tuple[Any, ...], list[_Update]]:
    """By device, dtype, and the split of DTensors, which is None for plain tensors and else "other"."""
    batches = defaultdict(list)
    for update in updates:
        param, grad, _ = update
        is_plain = type(param) in PLAIN_TENSORS and type(grad) is Tensor
        split = None if is_plain else split_of(param) if _is_sharded_alike(param, grad) else "other"
        # One unusual tensor must not send the others to the reference.
        is_empty = not (param if is_plain else local(param)).numel()
        is_usual = param.is_contiguous() and grad.is_contiguous() and not is_empty
        batches[param.device, param.dtype, split, is_usual].append(update)
    return batches


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return backend_for(backends.forced, device, (dtype,)) != "reference"


def _launches(updates: list[_Update], *, on_shards: bool) -> dict[tuple[Any, ...], list[_Update]]:
    """By the steps so far. Parameters that share memory would race in one launch."""
    parts = defaultdict(list)
    alone = _overlapping([local(param) if on_shards else param for param, _, _ in updates])
    for index, update in enumerate(updates):
        if not (step := update[2]["step"]).is_cpu:  # torch loads a fused group's onto the device.
            step = update[2]["step"] = step.cpu()
        parts[step.item(), step.dtype, index if index in alone else None].append(update)
    return parts


def _overlapping(tensors: list[Tensor]) -> set[int]:
    """The places of those without which no two share memory."""
    found, end = set(), 0
    starts = [x.data_ptr() for x in tensors]
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        if 0 < starts[index] < end:
            found.add(index)
        else:
            end = starts[index] + tensors[index].nbytes
    return found


def _is_fused(group: dict[str, Any], updates: list[_Update]) -> bool:
    """Whether torch's fused kernel is wanted, and right: the CPU's ignores strides."""
    on_cpu = (x for param, grad, state in updates if param.is_cpu for x in (param, grad, *state.values()))
    return bool(group["fused"]) and all(x.is_contiguous() for x in on_cpu)


def _step_with_torch(group: dict[str, Any], updates: list[_Update], scaling: _Scaling) -> None:
    for param, _, state in updates if group["fused"] else ():
        state["step"] = state["step"].to(param.device)
    (params, grads, moments, steps), (beta1, beta2) = _lists(group, updates), group["betas"]
    if (scale := scaling.scale) is not None:
        grads = [(grad * scale.to(grad.device)).to(grad.dtype) for grad in grads]
    options = {name: group[name] for name in (*_ONLY_TORCHS, *_OPTIONS)}
    options |= {"grad_scale": scaling.grad_scale, "found_inf": scaling.found_inf}
    if group["fused"] and not _is_fused(group, updates):
        options["fused"] = False
    has_complex = any(param.is_complex() for param in params)
    adam(params, grads, *moments, steps, beta1=beta1, beta2=beta2, has_complex=has_complex, **options)


def _step_with_kernel(
    group: dict[str, Any],
    updates: list[_Update],
    step: float,
    scale: Tensor | None,
    seed: int | None,
    *,
    on_shards: bool,
) -> None:
    params, grads, moments, steps = _lists(group, updates)
    if on_shards:
        torch.autograd.graph.increment_version(params)
        params, grads, *parts = ([local(x) for x in each] for each in (params, grads, *moments))
        moments = Moments(*parts)
    lr, beta1, beta2, eps, decay = map(
        float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    )
    scalars = factors(step, lr, beta1, beta2, eps, decay, group["maximize"])
    adamw_step(params, grads, *moments, scale, seed is not None, seed or 0, *scalars)
    # A Python number would be made a tensor anew for each count.
    add_to_each(steps, [torch.ones((), dtype=steps[0].dtype, device="cpu")] * len(steps))


def _lists(
    group: dict[str, Any], updates: list[_Update]
) -> tuple[list[Tensor], list[Tensor], Moments, list[Tensor]]:
    params, grads, states = zip(*updates, strict=True)
    names = _moment_names(group)
    moments = Moments(
        *([state[name] for state in states] if name in names else [] for name in Moments._fields)
    )
    return [*params], [*grads], moments, [state["step"] for state in states]


def _moment_names(group: dict[str, Any]) -> tuple[str, ...]:
    return Moments._fields if group["amsgrad"] else Moments._fields[:2]


def _initial_state(group: dict[str, Any], param: Tensor) -> dict[str, Tensor]:
    is_wide = torch.get_default_dtype() == torch.float64 and not group["fused"]
    device = param.device if group["capturable"] else "cpu"
    step = torch.zeros((), dtype=torch.float64 if is_wide else torch.float32, device=device)
    return {"step": step, **{name: torch.zeros_like(param) for name in _moment_names(group)}}


def _is_sharded_alike(param: Any, grad: Any) -> bool:
    """Whether they are DTensors whose shards can be updated alone."""
    if not (is_distributed(param) and is_distributed(grad)):
        return False
    return grad.placements == param.placements and not any(p.is_partial() for p in param.placements)


def _refuse_capture(group: dict[str, Any], param: Tensor) -> None:
    may_be_captured = param.is_cuda and not torch.compiler.is_compiling()
    if may_be_captured and not group["capturable"] and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would replay this step's number for ever; pass capturable=True")


def _why_only_torch(group: dict[str, Any], updates: list[_Update]) -> str | None:
    if name := next((name for name in _ONLY_TORCHS if group[name]), None):
        return f"{name}=True"
    if not group["decoupled_weight_decay"]:
        return "decoupled_weight_decay=False"
    return (
        "a parameter that is listed twice" if len({id(each[0]) for each in updates}) < len(updates) else None
    )


def _refuse_rounding_to_nearest(group: dict[str, Any], updates: list[_Update]) -> None:
    halves = [(param, grad) for param, grad, _ in updates if param.dtype == torch.bfloat16]
    if halves and (reason := _why_only_torch(group, updates)):
        raise ValueError(f"stochastic_rounding does not work with {reason}")
    for param, grad in halves:
        if not ((type(param) in PLAIN_TENSORS and type(grad) is Tensor) or _is_sharded_alike(param, grad)):
            raise TypeError(f"stochastic_rounding needs plain tensors or shards; got {type(param).__name__}")
