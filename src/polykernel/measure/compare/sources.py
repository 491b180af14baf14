"""What a name on the command line stands for: a model, an adapter on a model, or the built-in shape."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import MeasureError
from ..timing import Progress
from .adapters import Adapter, read_adapter, with_adapter
from .configs import BUILT_IN_SHAPE, import_transformers, read_config
from .models import pretrained_model, random_model
from .tasks import Task, task_of


@dataclass(frozen=True)
class Source:
    name: str
    config: Any
    task: Task
    random_weights: bool
    adapter: Adapter | None = None

    def skeleton(self) -> nn.Module:
        """On the meta device and without the adapter, to check the options before any weight is read."""
        return random_model(copy.deepcopy(self.config), torch.device("meta"), torch.float32, self.task)

    def load(self, device: torch.device, dtype: torch.dtype, progress: Progress) -> nn.Module:
        name = self.adapter.base if self.adapter else self.name
        progress(f"loading {name}")
        if self.random_weights:
            model = random_model(self.config, device, dtype, self.task)
        else:
            model = pretrained_model(name, self.config, device, dtype, progress, self.task)
        return with_adapter(model, self.adapter, self.random_weights) if self.adapter else model


def find_source(name: str | None, random_weights: bool, embeddings: bool) -> Source:
    if name is None:
        config = import_transformers().LlamaConfig(**BUILT_IN_SHAPE)
        return Source("built-in", config, Task.EMBEDDING if embeddings else Task.CAUSAL_LM, True)
    name = os.path.expanduser(name)
    if adapter := read_adapter(name, random_weights):
        if embeddings and adapter.task is not Task.EMBEDDING:
            raise MeasureError(
                f"--embeddings drops the head, and {name!r} adapts a {adapter.task.value} model"
            )
        return Source(name, adapter.base_config, adapter.task, random_weights, adapter)
    config = read_config(name)
    task = task_of(config, name)
    return Source(name, config, Task.EMBEDDING if embeddings else task, random_weights)
