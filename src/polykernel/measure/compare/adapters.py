"""A PEFT adapter's folder: which model it belongs to, and putting it on that model."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torch import nn

from ..errors import MeasureError, one_line, require
from .configs import read_config, read_settings
from .tasks import Task, task_of, task_of_class

CONFIG_FILE, BASE_KEY = "adapter_config.json", "base_model_name_or_path"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
WHOLE_MODEL_FILES = ("model*.safetensors", "pytorch_model*.bin")
TASKS = {"CAUSAL_LM": Task.CAUSAL_LM, "SEQ_2_SEQ_LM": Task.SEQ2SEQ, "FEATURE_EXTRACTION": Task.EMBEDDING}


@dataclass(frozen=True)
class Adapter:
    folder: str
    config: Any
    base: str
    base_config: Any
    task: Task


def read_adapter(folder: str, random_weights: bool) -> Adapter | None:
    """None unless `folder` holds an adapter without its model."""
    path = Path(folder, CONFIG_FILE)
    if not os.path.exists(path) or any(any(path.parent.glob(pattern)) for pattern in WHOLE_MODEL_FILES):
        return None
    peft, settings = _import_peft(), read_settings(path, "peft_type")
    try:
        config = peft.PeftConfig.from_peft_type(**settings)
    except Exception as error:  # Each type of adapter has checks of its own.
        raise MeasureError(f"{folder!r} has an {CONFIG_FILE} that peft rejects: {one_line(error)}") from None
    if config.is_prompt_learning:
        raise MeasureError(
            f"{folder!r} is a {settings['peft_type']} adapter, which adds tokens to the batch; "
            "give a LoRA adapter or the base model"
        )
    if not isinstance(base := settings.get(BASE_KEY), str) or not base:
        raise MeasureError(f"{str(path)!r} names no {BASE_KEY}; set it to the model's Hub name or folder")
    base = os.path.expanduser(base)
    try:
        base_config = read_config(base)
    except MeasureError as error:
        raise MeasureError(f"the base model {error} (it is the {BASE_KEY} in {str(path)!r})") from None
    # For a file that is not there, peft would ask the Hub.
    if not random_weights and not any(Path(folder, name).exists() for name in WEIGHT_FILES):
        raise MeasureError(f"{folder!r} has no {WEIGHT_FILES[0]} (--random-weights needs only the configs)")
    return Adapter(folder, config, base, base_config, _task(folder, settings, base, base_config))


def with_adapter(model: nn.Module, adapter: Adapter, random_weights: bool) -> nn.Module:
    peft, config = _import_peft(), copy.copy(adapter.config)
    config.inference_mode = False
    try:
        if not random_weights:
            loaded = peft.PeftModel.from_pretrained(model, adapter.folder, config=config, is_trainable=True)
            return cast(nn.Module, loaded)
        config.base_model_name_or_path = None  # A model built from a config has another name.
        config.init_lora_weights = False  # Or B would be zero, and with it A's gradient.
        return cast(nn.Module, peft.get_peft_model(model, config))
    except Exception as error:
        problem = f"cannot put the adapter {adapter.folder!r} on {adapter.base!r}"
        raise MeasureError(f"{problem}: {one_line(error)}") from None


def _task(folder: str, settings: dict[str, Any], base: str, base_config: Any) -> Task:
    """The one for whose model the adapter's weights are named."""
    task = task_of(base_config, base)
    if task_type := settings.get("task_type"):
        if task_type in TASKS:
            return TASKS[task_type]
    else:  # peft then notes the class that the adapter was made on.
        task_type = (settings.get("auto_mapping") or {}).get("base_model_class")
        if task_type is None:
            return task
        if found := task_of_class(task_type, base_config):
            return found
    raise MeasureError(
        f"{folder!r} is an adapter for {task_type}, and compare runs only language models and embeddings; "
        f"give its base model, {base!r}"
    )


def _import_peft() -> Any:
    return require("peft", "peft", "an adapter")
