"""The optional native launcher. It needs a compiler at install time and a torch with DLPack's C table."""

from importlib import import_module
from typing import Any

import torch

from ..._compat.tensors import is_zero_tensor


def _load() -> Any:
    try:
        module = import_module("._launcher", __name__)
    except ImportError:
        return None
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    return module if module.connect(torch.Tensor, torch.nn.Parameter, is_zero_tensor, table) else None


native = _load()
