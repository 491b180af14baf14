"""What `kernelize` would do to a model, from its config alone."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ..layers.entries import Entry
from ..layers.kernelize import kernelize
from ..layers.report import report_for
from .compare.configs import import_transformers, quiet_transformers, read_config
from .devices import DTYPES, default_dtype, select_device
from .errors import MeasureError, reason_of


@dataclass(frozen=True)
class Preview:
    model: str
    architecture: str
    device: str
    dtype: str
    replaced: list[Entry]
    skipped: list[Entry]
    format: int = 1


def preview(name: str, *, device: str | None = None, dtype: str | None = None) -> Preview:
    """The model is built on the meta device, and reported as if it were on `device`."""
    target, name = select_device(device), os.path.expanduser(name)
    dtype = dtype or default_dtype(target)
    with quiet_transformers(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report says it all.
        model = kernelize(_empty_model(read_config(name)), device=target)
    found = report_for(model, dict.fromkeys(model.modules(), (target, DTYPES[dtype])))
    return Preview(name, type(model).__name__, str(target), dtype, found.replaced, found.skipped)


def _empty_model(config: Any) -> Any:
    """Of the class that the config names, or else a causal language model if there is one."""
    transformers = import_transformers()
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    cls: Any = next((c for c in named if isinstance(c, type) and issubclass(c, torch.nn.Module)), None)
    is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    )
    automatic = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    try:
        with torch.device("meta"):
            model = cls(config) if cls else automatic.from_config(config, trust_remote_code=False)
    except Exception as error:
        raise MeasureError(f"cannot build a model from this config: {reason_of(error)}") from None
    return model
