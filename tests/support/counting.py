"""Counting the calls of operators, also where a kernelized model reaches them past `polykernel.ops`."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from polykernel import ops
from polykernel.layers.rewrite import normed_rope, qkv, residual, rope
from polykernel.ops.activation.gating import Gating


@contextmanager
def counting(counts, more=()):
    """`more` are further places: an owner, its attribute, and the name under which calls count."""
    places = [(ops, name, name) for name in ops.__all__]
    places += [(residual, "rms_norm_and_input", "rms_norm"), (normed_rope, "rms_norm_rope", "rms_norm_rope")]
    casting = {"add_rms_norm": residual, "rope": rope, "rms_norm_rope": normed_rope}
    places += [(owner, f"cast_{name}", name) for name, owner in casting.items()]

    def counted(owner, attribute, name):
        function = getattr(owner, attribute)

        def call(*args, **kwargs):
            counts[name or args[0].operator] += 1
            return function(*args, **kwargs)

        return patch.object(owner, attribute, call)

    def project_qkv(x, parameters, rotation, function=qkv.project_qkv):
        if outputs := function(x, parameters, rotation):
            counts["rms_norm_rope" if parameters[6:] else "rope"] += 1
        return outputs

    with ExitStack() as stack:
        stack.enter_context(patch.object(qkv, "project_qkv", project_qkv))
        for place in (*places, (Gating, "__call__", None), *more):
            stack.enter_context(counted(*place))
        yield counts
