"""Which layers a model runs, and whose code runs them. Nothing here asks polykernel's recogniser.

The layers are told by the names that transformers gives them, and the code by watching Python's calls.
"""

import inspect
import re
import sys
from collections import defaultdict
from contextlib import contextmanager

from torch import nn

from polykernel import ops
from polykernel.ops.activation.gating import Gating
from polykernel.ops.normed_rope import rms_norm_rope
from polykernel.ops.projection import project_gated
from polykernel.ops.projection.qkv import _rotary_call
from polykernel.ops.rope import rope_one

KINDS = ("rms_norm", "gated_mlp", "rope", "experts")

# The ways into the operators that do each kind's work.
_ENTRANCES = {
    "gated_mlp": {Gating.__call__.__code__, project_gated.__code__},
    "rope": {ops.rope.__code__, rope_one.__code__, rms_norm_rope.__code__, _rotary_call.__code__},
    "experts": {ops.moe.__code__},
}
_PUBLIC = {function.__code__ for function in vars(ops).values() if inspect.isfunction(function)}
_OPERATORS = _PUBLIC.union(*_ENTRANCES.values())
_OPERATOR_NAMES = {code.co_name for code in _OPERATORS}  # Much quicker to look up than code.
_RMS_NORM = re.compile(r"\w*(RMS\w*Norm\w*|T5LayerNorm)", re.IGNORECASE)
_ROTARY = re.compile(r"\w*apply\w*_(rotary|rope)\w*")
_EXPERTS = re.compile(r"\w*(?<!Shared)Experts")
_GATED_PROJECTIONS = [
    *({"gate_proj", "up_proj"}, {"gate_up_proj"}, {"w1", "w3"}, {"wi_0", "wi_1"}, {"w_0", "w_1"}),
    *({"input_linear", "output_linear"}, {"Wi", "Wo"}, {"weights_in"}, {"proj_up_gate"}),
]


class Watch:
    """For each module, the Python functions that ran while it was the innermost one."""

    def __init__(self, model):
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._model = model
        self._ran = defaultdict(set)

    @contextmanager
    def running(self):
        before = sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(before)

    def _note(self, frame, event, _):
        code = frame.f_code
        if event != "call" or not (
            code.co_name == "forward" or code.co_name in _OPERATOR_NAMES or _is_rotary(code)
        ):
            return
        while frame is not None:
            if frame.f_code.co_name == "forward" and id(frame.f_locals.get("self")) in self._paths:
                self._ran[self._paths[id(frame.f_locals["self"])]].add(code)
                return
            frame = frame.f_back

    def layers(self):
        """The (kind, path) of each layer that ran, in a model that is untouched."""
        found = set()
        for path, codes in self._ran.items():
            module = self._model.get_submodule(path)
            linear = {name for name, child in module.named_children() if isinstance(child, nn.Linear)}
            if _RMS_NORM.fullmatch(type(module).__name__) and not any(module.children()):
                found.add(("rms_norm", path))
            if any(names <= linear for names in _GATED_PROJECTIONS):
                found.add(("gated_mlp", path))
            stacked = sum(weight.dim() == 3 for weight in module.parameters(recurse=False))
            if stacked >= 2 and _EXPERTS.fullmatch(type(module).__name__):
                found.add(("experts", path))
            if any(map(_is_rotary, codes)):
                found.add(("rope", path))
        return found

    def was_replaced(self, kind, path):
        codes = self._ran.get(path, set())
        if kind == "rms_norm":  # Its operator may be called by its parent, fused with something else.
            return inspect.unwrap(type(self._model.get_submodule(path)).forward).__code__ not in codes
        return bool(codes & _ENTRANCES[kind]) and not (kind == "rope" and any(map(_is_rotary, codes)))

    def operators(self):
        return {code.co_name for codes in self._ran.values() for code in codes & _OPERATORS}


def _is_rotary(code):
    return "apply" in code.co_name and _ROTARY.fullmatch(code.co_name) is not None
