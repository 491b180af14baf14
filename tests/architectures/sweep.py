"""One model of the sweep: a training step before and after `kernelize`, in fp32 and in bf16."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers
from architectures.cases import IMAGE_TOKEN, OVERRIDES
from architectures.census import KINDS, Watch
from architectures.shrink import small_model

import polykernel
from polykernel.layers import built_in

# Of a tensor's norm. The floor, a share of the largest norm, is for gradients that are zero but for rounding.
FP32_TOLERANCE, FP32_FLOOR = 1e-3, 1e-6
# Of eager's own error in bf16.
BF16_TOLERANCE = 2.0
# Where eager's own error is a larger share of the gradients than this, twice that would let anything pass.
BF16_NOISE_LIMIT = 0.04

# The kind of batch, and whether gradient checkpointing is on. It is never turned off again.
EVERY_BATCH = [(kind, checkpoints) for checkpoints in (False, True) for kind in ("right", "left", "packed")]
EACH_KIND_ONCE = [("right", False), ("packed", False), ("left", True)]

_UNCOVERED = "it is recognised, but is called with a shape or order in memory that is not covered"


@dataclass
class Result:
    # Why the untouched model does not run, if it does not.
    failure: str | None = None
    # The worst error in each precision, as a share of the tolerance, and the tensor that has it.
    errors: dict[str, tuple[float, str]] = field(default_factory=dict)
    # For each kind, how many layers were replaced and how many ran.
    layers: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The (kind, path) of the layers that ran the model's own code, and the report's reason for it.
    missed: dict[tuple[str, str], str] = field(default_factory=dict)
    operators: set[str] = field(default_factory=set)
    fused_loss: bool = False
    # Whether it dropped the pads of a batch, and otherwise the report's reason.
    drops_padding: bool = False
    why_padding_stays: str = ""

    def disagreements(self):
        return {precision: error for precision, error in self.errors.items() if error[0] > 1}


def examine(case, device, *, bf16, batches=(), change=polykernel.kernelize):
    # Layers that are one torch call get a kernel only for large inputs, which these are not.
    with warnings.catch_warnings(action="ignore"), mock.patch.object(built_in, "SMALL_INPUT", 0):
        try:
            untouched = _perturbed(case).to(device)
            model, inputs = copy.deepcopy(untouched), _inputs(case, untouched.config, device)
            before = Watch(untouched)
            expected = _step(untouched.train(), inputs, before.running())
            if not all(tensor.isfinite().all() for tensor in expected.values()):
                raise ArithmeticError("its loss or gradients are not finite")
        except Exception as error:
            return Result(failure=f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        after = Watch(change(model))
        result = Result(errors={"fp32": _fp32_error(_step(model.train(), inputs, after.running()), expected)})
        _count(result, before, after, polykernel.report(model))
        if "input_ids" in inputs:
            _examine_batches(result, model, untouched, inputs, batches)
        if bf16:
            result.errors |= _bf16_errors(model.eval(), untouched.eval(), inputs, device)
    return result


def _examine_batches(result, model, untouched, inputs, batches):
    """A batch that the untouched model cannot take, or that gives it NaN, is left out."""
    usual = _padding_entry(model)  # Its reason does not depend on which batches follow.
    report = polykernel.report(model)
    is_hybrid = any(each.kind == "causal_conv" for each in report.replaced)
    is_recurrent = is_hybrid or any(each.kind == "linear_attention" for each in report.skipped)
    for kind, checkpoints in batches:
        if checkpoints and not model.supports_gradient_checkpointing:
            continue
        if kind == "packed" and is_recurrent:  # Untouched, it leaks. test_hybrids has the right results.
            continue
        batch = _rearranged(inputs, kind) | ({"use_cache": False} if is_hybrid else {})  # Or its pads stay.
        try:
            for each in (untouched, model) if checkpoints else ():
                each.gradient_checkpointing_enable({"use_reentrant": False})
            if untouched.device.type != "cpu":  # There a bad index would spoil the process.
                on_cpu = {name: x.cpu() if torch.is_tensor(x) else x for name, x in batch.items()}
                _step(copy.deepcopy(untouched).cpu(), on_cpu)
            expected = _step(untouched, batch)
        except Exception:
            continue
        if all(tensor.isfinite().all() for tensor in expected.values()):
            result.errors[kind + ", checkpointed" * checkpoints] = _fp32_error(_step(model, batch), expected)
    if (entry := _padding_entry(model)) is None:
        result.why_padding_stays = "it takes no mask"
    elif not entry.calls:
        result.why_padding_stays = (
            next(iter(entry.fallbacks), entry.reason) if usual.backend else usual.reason
        )
    result.drops_padding = not result.why_padding_stays


def _padding_entry(model):
    found = polykernel.report(model)
    return next((e for e in (*found.replaced, *found.skipped) if (e.kind, e.path) == ("padding", "")), None)


def _rearranged(inputs, kind):
    tokens = inputs["input_ids"]
    columns = torch.arange(tokens.shape[1], device=tokens.device)
    if kind == "packed":
        return inputs | {"position_ids": torch.stack([columns % 19, columns % 23])}
    # An image takes up to 17 positions. On the left, the first token's label is the last pad's to predict.
    mask = torch.stack([columns < 19, columns < 24])
    moved = {name: x.clone() for name, x in inputs.items() if getattr(x, "shape", None) == tokens.shape}
    moved["labels"].masked_fill_(~mask, -100)
    moved["attention_mask"] = mask.long()
    for each in moved.values() if kind == "left" else ():
        each[0] = each[0].roll(5)
    # As most loops call it, with the cache that the config asks for.
    return {name: x for name, x in inputs.items() if name != "use_cache" or kind == "left"} | moved


def _perturbed(case):
    """The model, with weights under which no factor is one and no term is zero."""
    torch.manual_seed(0)
    auto_class = getattr(transformers, f"AutoModelFor{case.task}")
    model = small_model(auto_class, case.model_type, OVERRIDES.get(case.model_type, {}) | case.options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2 if parameter.dim() == 1 else 0.05)
    return model


def _inputs(case, config, device):
    tokens, pixels = torch.randint(4, IMAGE_TOKEN, (2, 24)), torch.randn(2, 3, 32, 32)
    inputs = {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}
    if case.task == "ImageClassification":
        inputs = {"pixel_values": pixels, "labels": torch.tensor([0, 1])}
    elif case.task == "CausalLM" and hasattr(config, "num_image_with_embedding"):
        inputs["pixel_values"] = pixels  # Its loss skips an image's positions, whether there is one or not.
    elif case.task == "ImageTextToText":
        inputs["pixel_values"] = pixels
        # These take each image as a list of patches, of two frames, and merge them in fours.
        if merges := hasattr(config.vision_config, "spatial_merge_size"):
            inputs |= {"pixel_values": torch.randn(32, 384), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        tokens[:, 1 : 5 if merges or hasattr(config.vision_config, "pixel_shuffle_ratio") else 17] = (
            IMAGE_TOKEN
        )
        if merges or hasattr(config, "mm_tokens_per_image"):
            inputs["mm_token_type_ids" if merges else "token_type_ids"] = (tokens == IMAGE_TOKEN).long()
    options = {"use_cache": False} if case.task in ("CausalLM", "Seq2SeqLM", "ImageTextToText") else {}
    return {name: tensor.to(device) for name, tensor in inputs.items()} | options


def _step(model, inputs, context=None):
    """The loss and every gradient."""
    torch.manual_seed(1)
    model.zero_grad()
    if "pixel_values" in inputs:
        inputs = inputs | {"pixel_values": inputs["pixel_values"].to(model.dtype)}
    with context or nullcontext():
        loss = model(**inputs).loss
    loss.backward()
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return {name: tensor.detach().float().clone() for name, tensor in {"loss": loss, **gradients}.items()}


def _fp32_error(actual, expected):
    if differing := actual.keys() ^ expected.keys():
        return float("inf"), min(differing)
    floor = FP32_FLOOR * max(tensor.norm() for tensor in expected.values())
    return max(
        (_ratio((actual[name] - tensor).norm(), FP32_TOLERANCE * tensor.norm() + floor), name)
        for name, tensor in expected.items()
    )


def _bf16_errors(model, untouched, inputs, device):
    """Without dropout, whose mask may depend on the dtype. Modes that eager cannot judge are left out."""
    errors, exact = {}, None
    for name, context in (("autocast", torch.autocast(device.type, torch.bfloat16)), ("bf16", None)):
        try:
            exact = exact or _step(untouched, inputs)
            eager = _step(untouched if context else untouched.bfloat16(), inputs, context)
        except (RuntimeError, ValueError, TypeError, AssertionError):
            continue
        gradients = {name: tensor for name, tensor in exact.items() if name != "loss"}
        ours = _step(model if context else model.bfloat16(), inputs, context)
        noise = _distance(eager, exact)
        if noise <= BF16_NOISE_LIMIT * _distance(dict.fromkeys(gradients, 0), gradients):
            errors[name] = _ratio(_distance(ours, exact), BF16_TOLERANCE * noise), "all tensors"
    return errors


def _distance(results, exact):
    return torch.stack([(results[name] - tensor).norm() for name, tensor in exact.items()]).norm()


def _ratio(error, allowed):
    return float((error / allowed).nan_to_num(nan=float("inf")))


def _count(result, before, after, report):
    replaced = {(entry.kind, entry.path) for entry in report.replaced}
    reasons = {(entry.kind, entry.path): entry.reason for entry in report.skipped}
    layers = before.layers()
    for layer in sorted(layers):
        if layer not in replaced or not after.was_replaced(*layer):
            unseen = _UNCOVERED if layer in replaced else "its form is not one that is looked for"
            result.missed[layer] = reasons.get(layer, unseen)
    for kind in KINDS:
        total, missed = (sum(layer[0] == kind for layer in group) for group in (layers, result.missed))
        result.layers[kind] = total - missed, total
    result.operators = after.operators()
    losses = [entry for entry in report.replaced if entry.kind == "loss" and entry.backend != "reference"]
    result.fused_loss = "linear_cross_entropy" in result.operators
    if losses and not result.fused_loss:
        result.errors["report"] = float("inf"), "it says that the loss is fused"
    result.missed |= {layer: reason for layer, reason in reasons.items() if layer[0] == "loss"}
