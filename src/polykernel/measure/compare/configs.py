"""A model's config from the Hub or a folder, with errors that name the cause."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..errors import MeasureError, one_line, require

# SmolLM2's tied vocabulary, on layers small enough for two CPU cores.
BUILT_IN_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def import_transformers() -> Any:
    return require("transformers", "transformers", "reading a model")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its advice is about calls that the user did not write."""
    logging = import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def read_config(name: str) -> Any:
    """Of any kind of model."""
    if os.path.isdir(name):
        return _from_folder(name)
    if os.path.exists(name):
        raise MeasureError(f"{name!r} is a file; give the folder that holds config.json")
    if not HUB_NAME.fullmatch(name):
        raise MeasureError(f"{name!r} is neither a folder nor a Hub name such as owner/model")
    return _parse(name, name, "is not a folder, and cannot be loaded from the Hub")


def read_settings(path: Path, key: str) -> dict[str, Any]:
    """A JSON object that has a value for `key`."""
    try:
        settings = json.loads(path.read_bytes())  # Given bytes, json sees through a byte order mark.
    except (OSError, ValueError) as error:
        raise MeasureError(f"cannot read {str(path)!r}: {one_line(error)}") from None
    if not isinstance(settings, dict) or not settings.get(key):
        raise MeasureError(f"{str(path)!r} names no {key}")
    return settings


def text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True) if config.is_encoder_decoder else config.get_text_config()


def _from_folder(name: str) -> Any:
    if not (path := Path(name, "config.json")).exists():
        raise MeasureError(f"{name!r} has no config.json; give a folder made by save_pretrained")
    settings = read_settings(path, "model_type")
    with TemporaryDirectory() as clean:
        Path(clean, "config.json").write_text(json.dumps(settings), encoding="utf-8")
        return _parse(clean, name, "has a config.json that transformers rejects")


def _parse(source: str, name: str, problem: str) -> Any:
    try:
        return import_transformers().AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # transformers and the Hub's client have no common type of error.
        if "trust_remote_code" in str(error):
            raise MeasureError(f"{name!r} brings code of its own, which polykernel does not run") from None
        raise MeasureError(f"{name!r} {problem}: {one_line(error)}") from None
