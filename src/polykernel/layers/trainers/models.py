"""What a trainer or a pipeline is, and which models it has."""

import inspect
import sys
from typing import Any

from torch import nn

from ..._compat.modules import children, forward_of, hooks_of
from ..outer import has_foreign_forward
from ..rewrite.effects import comes_from

_LIBRARIES = "transformers", "trl"
_MODELS = "model", "ref_model", "teacher_model", "teacher_models"
_WRAPPERS = "peft.", "deepspeed.", "torch.nn.parallel.distributed", "torch.distributed."
# By the module that defines each. A program that has not imported it has no such object.
_PIPELINES = {
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
    "diffusers.modular_pipelines.modular_pipeline": "ModularPipeline",
    "transformers.pipelines.base": "Pipeline",
}


def is_trainer(subject: object) -> bool:
    return isinstance(subject, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def stock_class(trainer: Any) -> type:
    return next(cls for cls in type(trainer).__mro__ if cls.__module__.partition(".")[0] in _LIBRARIES)


def is_own(trainer: Any, name: str) -> bool:
    """Whether the method is not the library's."""
    own = inspect.getattr_static(trainer, name, None)
    home = getattr(inspect.unwrap(getattr(own, "__func__", own)), "__module__", None) or _LIBRARIES[0]
    is_overridden = own is not inspect.getattr_static(stock_class(trainer), name, None)
    return is_overridden or home.partition(".")[0] not in _LIBRARIES


def _is_pipeline(subject: object) -> bool:
    return any(
        isinstance(subject, getattr(sys.modules.get(home), name, ())) for home, name in _PIPELINES.items()
    )


def models_of(subject: Any) -> dict[str, nn.Module]:
    """By path. A trainer's reward models are left out: they only score, and need match no other's."""
    if isinstance(subject, nn.Module):
        return {"": subject}
    if _is_pipeline(subject):
        names = [*vars(subject)]
    elif not is_trainer(subject):
        raise TypeError(
            f"model must be a torch.nn.Module, a Trainer or a pipeline; got {type(subject).__name__}"
        )
    elif subject.model_init is not None:
        raise ValueError(
            "this trainer makes a new model for each run, so call kernelize inside its model_init"
        )
    else:
        names = [*_MODELS]
    paths: dict[nn.Module, str] = {}
    for name in names:
        found = vars(subject).get(name)
        for key, model in found.items() if isinstance(found, dict) else [(None, found)]:
            if isinstance(model, nn.Module):
                paths.setdefault(model, name if key is None else f"{name}.{key}")
    # A component may be a part of another, which is then planned as a whole.
    inside = {part for model in paths for part in model.modules() if part is not model}
    return {path: model for model, path in paths.items() if model not in inside or is_trainer(subject)}


def language_model_in(model: nn.Module) -> nn.Module | None:
    """The outermost of transformers' models, inside whatever PEFT, DDP or an engine has put round it."""
    base, level = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()), [model]
    while level and not any(isinstance(each, base) for each in level):
        level = [child for each in level for child in children(each).values() if child is not None]
    return next((each for each in level if isinstance(each, base)), None)


def directly_called(model: nn.Module) -> nn.Module | None:
    """Its language model, if only those libraries' code stands between that and the caller."""
    if (found := language_model_in(model)) is None or has_foreign_forward(found):
        return None
    while model is not found:
        code = forward_of(type(model)), *hooks_of(model)
        if has_foreign_forward(model) or not all(comes_from(each, _WRAPPERS) for each in code):
            return None
        model = next(each for each in model.children() if found in each.modules())
    return found
