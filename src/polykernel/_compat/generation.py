"""The private methods that transformers' sampling loop calls. Without them it runs as it is."""

from typing import Any

from . import PUBLIC_ONLY

LOOP, PREFILL, UPDATE = "_sample", "_prefill", "_update_model_kwargs_for_generation"
_STOP_CHECK, _PASSED_IN = "StopCheck", "_is_user_defined"
STOP_CHECKS = _STOP_CHECK, "DeferredStopCheck"
COMPILED = "_compiled_call", "_last_compile_config"
OWN_ATTRIBUTES = "_prepare_encoder_decoder_kwargs_for_generation", "_previous_max_cache_length"


def is_known_loop(loop: Any) -> bool:
    names = getattr(getattr(loop, "__code__", None), "co_names", ())
    return not PUBLIC_ONLY and {UPDATE, "prepare_inputs_for_generation", "__call__", *STOP_CHECKS} <= {*names}


def pad_of(config: object) -> Any:
    """The tensor that the loop pads finished rows with, or None."""
    return getattr(config, "_pad_token_tensor", None)


def was_passed_in(cache: object) -> bool:
    return bool(getattr(cache, _PASSED_IN, False))


def attributes_of(cache: object) -> set[str]:
    """But for `generate`'s own mark."""
    return {*vars(cache)} - {_PASSED_IN}
