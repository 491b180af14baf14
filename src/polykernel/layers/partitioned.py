"""Letting recognition see the shapes of parameters that ZeRO-3 or FSDP1 has cut into flat parts."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .._compat.modules import own_parameters
from .._compat.parallel import whole_shapes


@contextmanager
def with_whole_shapes(modules: Collection[nn.Module]) -> Iterator[None]:
    """Meta tensors stand in, so that no rank waits for another."""
    with ExitStack() as stack:
        for module, name, shape in [*whole_shapes(modules)]:
            table: Any = own_parameters(module)
            if (part := table.get(name)) is not None:
                stack.callback(table.update, {name: part})
                table[name] = nn.Parameter(
                    torch.empty(shape, dtype=part.dtype, device="meta"), part.requires_grad
                )
        yield
