"""Counting the calls of operators, also where a kernelized model reaches them past `polykernel.ops`."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from polykernel import ops
from polykernel.layers.rewrite import normed_rope, residual
from polykernel.ops.activation.gating import Gating


@contextmanager
def counting(counts, more=()):
    """`more` are further places: an owner, its attribute, and the name under which calls count."""
    places = [(ops, name, name) for name in ops.__all__]
    places += [(residual, "rms_norm_and_input", "rms_norm"), (normed_rope, "rms_norm_rope", "rms_norm_rope")]

    def counted(owner, attribute, name):
        function = getattr(owner, attribute)

        def call(*args, **kwargs):
            counts[name or args[0].operator] += 1
            return function(*args, **kwargs)

        return patch.object(owner, attribute, call)

    with ExitStack() as stack:
        for place in (*places, (Gating, "__call__", None), *more):
            stack.enter_context(counted(*place))
        yield counts
