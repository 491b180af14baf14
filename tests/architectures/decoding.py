"""One model of the sweep through `generate`, in fp32, against the untouched model."""

import copy
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from architectures.cases import IMAGE_TOKEN
from architectures.sweep import _inputs, _perturbed

import polykernel
from polykernel.layers import buckets
from polykernel.layers.decode import cache
from support.graphs import decoding_on

TOLERANCE, NEW_TOKENS = 1e-3, 20


@dataclass
class Decoded:
    errors: dict[str, float] = field(default_factory=dict)  # Of the logits, as shares of the tolerance.
    replayed: int = 0
    reasons: list[str] = field(default_factory=list)

    @property
    def is_captured(self):
        return self.replayed > 0 and all("too short" in each for each in self.reasons)

    def disagreements(self):
        return {setup: error for setup, error in self.errors.items() if not error <= 1}


def examine_decoding(case, device):
    """What the untouched model cannot generate is left out. The cache grows in each call."""
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(buckets, "LEAST_STEP", 16),
        mock.patch.object(cache, "LEAST_ROOM", 8),
        decoding_on(device),
    ):
        result, eager, expected = Decoded(), _perturbed(case).eval(), []
        inputs = {
            name: x
            for name, x in _inputs(case, eager.config, "cpu").items()
            if name not in ("labels", "use_cache")
        }
        try:  # On a GPU, a bad index would spoil the process.
            expected.extend(_calls(eager, inputs))
        except Exception:
            if not expected:
                return result
        inputs = {name: x.to(device) for name, x in inputs.items()}
        ours = polykernel.kernelize(copy.deepcopy(eager).to(device))
        for (setup, theirs), (_, found) in zip(expected, _calls(ours, inputs), strict=False):
            logits, exact = (
                torch.stack(each.logits or [each.sequences.float()]).cpu().nan_to_num(0, 0, 0)
                for each in (found, theirs)
            )
            is_same = found.sequences.cpu().equal(theirs.sequences)
            result.errors[setup] = (
                float((logits - exact).norm() / exact.norm() / TOLERANCE) if is_same else torch.inf
            )
    for entry in (each for each in polykernel.report(ours).replaced if each.kind == "decoding"):
        result.replayed, result.reasons = entry.calls, [*entry.fallbacks]
    return result


def _calls(model, inputs):
    def generate(eos=IMAGE_TOKEN + 1, **given):
        options = {"do_sample": False, "num_beams": 1, "use_cache": True, "max_new_tokens": NEW_TOKENS}
        tokens = {
            "pad_token_id": 3,
            "eos_token_id": eos,
            "suppress_tokens": [IMAGE_TOKEN],
            "forced_eos_token_id": None,
        }
        return model.generate(
            **options | tokens | {"output_logits": True} | given, return_dict_in_generate=True
        )

    ids, mask = inputs["input_ids"], torch.ones_like(inputs["input_ids"])
    if inputs.keys() == {"input_ids"}:
        ids, mask = ids[:, :9], mask[:, :9].clone()
        mask[0, :4] = 0
    given = inputs | {"input_ids": ids, "attention_mask": mask}
    yield "left-padded", (first := generate(**given))
    ends = [int(first.sequences[0, -15]), int(first.sequences[1, -6])]
    yield "early stops", generate(eos=ends, **given)
    if inputs.keys() == {"input_ids"}:
        yield "by our sampler", generate(eos=ends, **given, suppress_tokens=None, output_logits=False)
        for length in (3, 5, 4, 8):  # The last prompt is replayed too.
            yield (
                f"one row of {length}",
                generate(input_ids=ids[1:, :length], attention_mask=mask[1:, :length]),
            )
        longer, name = (
            torch.cat((first.sequences, ids[:, :2]), 1),
            "cache" if "cache" in first else "past_key_values",
        )
        mask = torch.nn.functional.pad(mask, (0, longer.shape[1] - mask.shape[1]), value=1)
        yield "continued", generate(input_ids=longer, attention_mask=mask, **{name: first[name]})
