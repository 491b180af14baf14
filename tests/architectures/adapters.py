"""One model of the sweep with PEFT's LoRA on all its linear layers, in fp32, against untouched PEFT."""

import copy
import warnings
from dataclasses import dataclass, field
from unittest import mock

import peft
import torch
from architectures.sweep import _fp32_error, _inputs, _perturbed, _rearranged, _step
from torch import nn
from transformers.pytorch_utils import Conv1D

import polykernel
from polykernel.layers import built_in
from polykernel.layers.linear import tiles
from polykernel.measure.compare.lora import quantized

DROPOUT = 0.25


@dataclass
class Adapted:
    errors: dict[str, tuple[float, str]] = field(default_factory=dict)  # As in `sweep.Result`, by set-up.
    # Of the LoRA layers that were called in the first set-up: how many ran ours, and why the others did not.
    fused: int = 0
    reasons: set[str] = field(default_factory=set)

    def disagreements(self):
        return {setup: error for setup, error in self.errors.items() if error[0] > 1}


def examine_adapters(case, device, setups=None):
    """A set-up that untouched PEFT cannot run is left out."""
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(built_in, "SMALL_INPUT", 0),
        mock.patch.multiple(tiles, TILE_ELEMENTS=2000, _FEWEST_ROWS=1),
    ):
        result, base = Adapted(), _perturbed(case).to(device)
        inputs = _inputs(case, base.config, device)
        for setup in setups or SETUPS:
            try:
                expected = [*setup(copy.deepcopy(base), inputs, lambda model, **_: model)]
            except Exception:
                continue
            if not all(tensor.isfinite().all() for _, step, _ in expected for tensor in step.values()):
                continue
            actual = setup(copy.deepcopy(base), inputs, polykernel.kernelize)
            for (name, ours, model), (_, theirs, _) in zip(actual, expected, strict=True):
                result.errors[name] = _fp32_error(ours, theirs)
                if result.errors[name][0] > 1:  # In a chaotic model, eager's own rounding may be as large.
                    wide = setup(copy.deepcopy(base), inputs, lambda model, **_: model.double())
                    exact = next(step for other, step, _ in wide if other == name)
                    share = _fp32_error(ours, exact)[0] / (2 * _fp32_error(theirs, exact)[0])
                    result.errors[name] = share, "against twice eager's distance from float64"
                if len(result.errors) == 1:
                    entries = [each for each in polykernel.report(model).replaced if each.kind == "linear"]
                    result.fused = sum(bool(each.calls) for each in entries)
                    result.reasons = {reason for each in entries for reason in each.fallbacks}
    return result


def _config(model, head=False, **options):
    paths = [path for path, each in model.named_modules() if isinstance(each, (nn.Linear, Conv1D))]
    paths = [path for path in paths if head or model.get_submodule(path) is not model.get_output_embeddings()]
    # PEFT refuses the layers whose weights a Mamba block reads by itself.
    paths = [path for path in paths if not path.endswith(("mixer.out_proj", "mamba.out_proj"))]
    options = {"rank_pattern": dict.fromkeys(paths[1::3], 3), **options}
    return peft.LoraConfig(r=4, target_modules=paths, init_lora_weights=False, **options)


def _with_lora(model, **options):
    torch.manual_seed(0)
    return _damped(peft.get_peft_model(model, _config(model, **options)).train())


def _damped(model):
    """At their default size, random adapters would make the deeper models chaotic."""
    for name, each in model.named_parameters():
        if "lora_B" in name:
            each.data *= 0.25
    return model


def _checkpointed(model):
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def switching(base, inputs, change):
    other = _config(base, use_rslora=True, lora_bias=True)
    model = change(_with_lora(base, bias="all"))
    yield "ranks and biases", _step(model, inputs), model
    torch.manual_seed(0)
    model.add_adapter("other", other)
    _damped(model).base_model.set_adapter(["default", "other"])
    yield "two adapters, rsLoRA", _step(model.train(), inputs), model
    model.set_adapter("default")
    with model.disable_adapter(), torch.no_grad():
        yield "disabled", {"loss": model.eval()(**inputs).loss}, model
    model.merge_adapter()
    with torch.no_grad():
        yield "merged", {"loss": model(**inputs).loss}, model


def kernelized_first(base, inputs, change):
    model = _checkpointed(_with_lora(change(base, offload=True), head=True))
    batch = _rearranged(inputs, "right") if "input_ids" in inputs else inputs
    yield "kernelized first, the head, tiles, padded, checkpointed", _step(model, batch), model


def trained_head(base, inputs, change):
    """With one rank, as the adapters' kernels need."""
    saved = [path for path, each in base.named_modules() if each is base.get_output_embeddings()]
    model = change(_checkpointed(_with_lora(base, rank_pattern={}, modules_to_save=saved or None)))
    yield "modules_to_save, checkpointed", _step(model, inputs), model


def trained_tokens(base, inputs, change):
    indices = inputs["input_ids"].unique()[:3].tolist()
    model = change(_with_lora(base, trainable_token_indices=indices))
    yield "trainable_token_indices", _step(model, inputs), model


def dropout(base, inputs, change):
    """Both draw their masks in one way, and the model's other dropouts are off."""
    model = _with_lora(base, lora_dropout=DROPOUT).eval()
    for path, each in model.named_modules():
        each.training = "lora_dropout" in path

    def drop(x, p=0.5, training=True, inplace=False):
        return x * x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - p) / (1 - p) if training else x

    with mock.patch.object(torch.nn.functional, "dropout", drop):
        yield "dropout", _step(model := change(model), inputs), model


def dora(base, inputs, change):
    yield "DoRA", _step(model := change(_with_lora(base, use_dora=True)), inputs), model


def qlora(base, inputs, change):
    model = change(_checkpointed(_with_lora(quantized(base))))
    yield "QLoRA, checkpointed", _step(model, inputs), model


SETUPS = (switching, kernelized_first, trained_head, trained_tokens, dropout, dora, qlora)
