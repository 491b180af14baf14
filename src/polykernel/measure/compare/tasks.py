"""What a model is run for, which decides its head and its inputs."""

from enum import Enum
from typing import Any

from ..errors import MeasureError
from .configs import import_transformers

MASKED_LM_HEADS = ("ForMaskedLM", "ForPreTraining", "LMHeadModel")


class Task(Enum):
    CAUSAL_LM = "causal LM"
    MASKED_LM = "masked LM"
    SEQ2SEQ = "seq2seq"
    EMBEDDING = "embedding"

    @property
    def decodes(self) -> bool:
        return self in (Task.CAUSAL_LM, Task.SEQ2SEQ)


def task_of(config: Any, name: str) -> Task:
    """An encoder that was saved without a language model's head is run for its embeddings."""
    transformers, saved_as = import_transformers(), [str(each) for each in config.architectures or ()]
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and any(
        each.endswith("EncoderModel") for each in saved_as
    ):
        return Task.EMBEDDING
    # transformers also offers causal heads for encoders and for the second half of a translator.
    if config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return Task.SEQ2SEQ
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        has_head = not saved_as or any(each.endswith(MASKED_LM_HEADS) for each in saved_as)
        return Task.MASKED_LM if has_head else Task.EMBEDDING
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return Task.CAUSAL_LM
    raise MeasureError(
        f"{name!r} is a {config.model_type} model, not a causal language model, text encoder or text-to-text "
        "model; `polykernel report` takes any kind"
    )


def task_of_class(name: str, config: Any) -> Task | None:
    """None for a class with another head, such as a classifier."""
    transformers = import_transformers()
    mappings = (
        (Task.SEQ2SEQ, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
        (Task.MASKED_LM, transformers.MODEL_FOR_MASKED_LM_MAPPING),
        (Task.CAUSAL_LM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (Task.EMBEDDING, transformers.MODEL_FOR_TEXT_ENCODING_MAPPING),
        (Task.EMBEDDING, transformers.MODEL_MAPPING),
    )
    classes = ((task, mapping.get(type(config), None)) for task, mapping in mappings)
    return next((task for task, cls in classes if getattr(cls, "__name__", None) == name), None)


def auto_class(task: Task, config: Any) -> Any:
    transformers = import_transformers()
    if task is Task.EMBEDDING and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    if task is Task.EMBEDDING and config.is_encoder_decoder:
        raise MeasureError(f"a {config.model_type} model's encoder cannot be loaded alone for embeddings")
    return {
        Task.CAUSAL_LM: transformers.AutoModelForCausalLM,
        Task.MASKED_LM: transformers.AutoModelForMaskedLM,
        Task.SEQ2SEQ: transformers.AutoModelForSeq2SeqLM,
        Task.EMBEDDING: transformers.AutoModel,
    }[task]
