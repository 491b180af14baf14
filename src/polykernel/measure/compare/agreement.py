"""Whether a kernelized model computes the loss, gradients or embeddings of the untouched one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import MeasureError, is_out_of_memory, reason_of
from .batches import Batch
from .configs import import_transformers
from .models import fp32_copy, trainable, unwrapped
from .results import Check

FP32_LIMIT, FP32_GRADIENT_LIMIT = 1e-4, 1e-3
# A gradient this far below the typical one, such as a key bias's, is mostly rounding error.
NEGLIGIBLE_GRADIENT = 1e-2


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    token_losses: Tensor
    gradients: Sequence[Tensor]


def check_training(
    model: nn.Module, kernelized: nn.Module, batch: Batch, dtype: torch.dtype
) -> tuple[Check, Check]:
    """The loss and the gradients, against the untouched model in fp32."""
    half = dtype != torch.float32
    with _blaming_the_model("take a training step"):
        recompute = _recomputes_without_dropout(model, batch)
        exact = _run(
            _checkpointed(fp32_copy(model)) if half else model,
            replace(batch, autocast=None),
            recompute and not half,
        )
        eager = _distances(_run(model, batch, recompute) if half else exact, exact, half)
    if not all(map(math.isfinite, eager)):
        raise MeasureError(f"the untouched model's loss or gradients are not finite in {dtype}")
    ours = _distances(_run(kernelized, batch, recompute), exact, half)
    return _check(ours[0], eager[0], FP32_LIMIT, half), _check(ours[1], eager[1], FP32_GRADIENT_LIMIT, half)


@torch.no_grad()
def check_embeddings(model: nn.Module, kernelized: nn.Module, batch: Batch, dtype: torch.dtype) -> Check:
    """The last hidden states, against the untouched model in fp32."""

    def embed(model: nn.Module) -> Tensor:
        hidden: Tensor = model.eval()(**batch.inputs).last_hidden_state
        return hidden[batch.judged].float()

    def distance(found: Tensor) -> float:
        return (_size(found - exact) / _size(exact)).item()

    half = dtype != torch.float32
    with _blaming_the_model("embed a batch"):
        exact = embed(fp32_copy(model) if half else model)
        eager = distance(embed(model) if half else exact)
    if not math.isfinite(eager):
        raise MeasureError(f"the untouched model's embeddings are not finite in {dtype}")
    return _check(distance(embed(kernelized)), eager, FP32_LIMIT, half)


def _check(distance: float, eager_distance: float, fp32_limit: float, half: bool) -> Check:
    limit = 2 * eager_distance if half else fp32_limit
    return Check(distance, eager_distance if half else None, limit, agrees=distance <= limit)


@contextmanager
def _blaming_the_model(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise MeasureError(f"the untouched model cannot {action}: {reason_of(error)}") from None


def _checkpointed(model: nn.Module) -> nn.Module:
    """So that fp32 needs no more memory for activations than the timed step does.

    transformers' own checkpointing works only in training mode, which would turn dropout on.
    """
    for module in model.modules():
        if isinstance(module, import_transformers().GradientCheckpointingLayer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return model


def _recomputes_without_dropout(model: nn.Module, batch: Batch) -> bool:
    """Checkpointing needs a layer's training flag, by which a few models also turn the layer's dropout on."""
    if not _start_recomputing(model.eval()):
        return False
    device = batch.tokens.device
    generator = torch if device.type == "cpu" else torch.get_device_module(device)
    before = generator.get_rng_state(), torch.get_rng_state()
    with torch.no_grad():
        batch.loss(model)
    return all(map(torch.equal, before, (generator.get_rng_state(), torch.get_rng_state())))


def _start_recomputing(model: nn.Module) -> bool:
    """Sets that flag alone, so that the layers' children stay as they are. False without checkpointing."""
    layers = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
    for layer in layers:
        layer.training = True
    return bool(layers)


def _distances(outcome: Outcome, exact: Outcome, half: bool) -> tuple[float, float]:
    # Token by token as well: in the mean alone, errors cancel, and eager may be exact by luck.
    per_token = (outcome.token_losses - exact.token_losses).abs().mean()
    loss = torch.maximum(per_token, (outcome.loss - exact.loss).abs()) / exact.loss.abs()
    each = _relative_distances(outcome.gradients, exact.gradients)
    # In half precision, which parameter fares worst is chance; their root mean square is steady.
    return loss.item(), (each.square().mean().sqrt() if half else each.max()).item()


def _run(model: nn.Module, batch: Batch, recompute: bool) -> Outcome:
    model.eval()
    with torch.no_grad(), batch.precision():
        token_losses = _token_losses(model, batch)
    # The loss is made as in training, while every dropout below stays off.
    model.training = unwrapped(model).training = True
    if recompute:
        _start_recomputing(model)
    loss = batch.loss(model)
    loss.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in trainable(model)]
    model.zero_grad()
    return Outcome(loss.detach().float(), token_losses, gradients)


def _token_losses(model: nn.Module, batch: Batch) -> Tensor:
    """From a call without labels: reading the logits of one with labels makes later calls keep their pads."""
    inputs = dict(batch.inputs)
    if unwrapped(model).config.is_encoder_decoder:
        inputs["decoder_input_ids"] = batch.tokens
    rows = zip(model(**inputs).logits, batch.tokens.roll(-1, 1), strict=True)
    losses = [nn.functional.cross_entropy(row.float(), ids, reduction="none") for row, ids in rows]
    return torch.stack(losses)[batch.judged]


def _relative_distances(gradients: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    """One for each parameter, so that a norm's few weights count as much as a matrix."""
    errors = torch.stack([_size(ours - truth) for ours, truth in zip(gradients, exact, strict=True)])
    sizes = torch.stack([_size(truth) for truth in exact])
    return errors / sizes.clamp(min=NEGLIGIBLE_GRADIENT * sizes[sizes != 0].median())


def _size(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm / math.sqrt(max(1, tensor.numel()))
