"""transformers' own `generate`, as a copy that finds our loop; and the report's count of its calls."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial, wraps
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..._compat import generation
from ...runtime import backends
from ..attention.recognition import is_dynamic_cache
from ..decorators import redecorated, with_globals, wrapper_chain
from ..record import Outcome, Record, record_of
from ..stack.cuda import is_turned_off
from . import cuda, host
from .callbacks import has_callbacks, is_librarys, is_stock
from .decoder import Decoder
from .forms import NOT_DYNAMIC
from .kept import KIND, NO_MEMORY, Kept
from .loop import MAKE_INPUTS, run_loop
from .static import WithOwnForwards, asks_for_compiler, dynamic_cache_for, name_of_unseen_cache

_ENTRY = Outcome(KIND, True, "for greedy search and sampling in generate", by_a_call=True)
_OTHER_MODE = "it was beam search or assisted decoding"
_UNKNOWN = "this release of transformers, or this model, has a loop that is not known"
_IN_STEP = "its ranks must take their steps together"
_SHORT = "it was too short to be worth a capture"


def generate(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    theirs, record = type(model).generate, record_of(model)
    if not is_compiling() and record is not None and _is_wanted(model, record):
        try:
            inner = wrapper_chain(theirs)[-1]
        except LookupError:
            _count(record, _UNKNOWN)
        else:  # It takes its loop from the model's class, so no attribute of the instance could stand in.
            theirs = redecorated(
                theirs, with_globals(inner, {"getattr": partial(_look_up, type(model), record)})
            )
    return theirs(model, *args, **kwargs)


def _is_wanted(model: Any, record: Record) -> bool:
    if is_turned_off() or backends.forced == "reference":
        return False
    is_mapped = record.request and any(map(record.request.why_not_built_in, ("attention", "linear")))
    return (cuda.has_graphs(model.device) or host.replays_on(model.device)) and not is_mapped


def _look_up(cls: type, record: Record, owner: object, name: str, *default: object) -> Any:
    found = getattr(owner, name, *default)
    if owner is not cls:
        return found
    if name == generation.LOOP and is_stock(found) and generation.is_known_loop(found):
        return wraps(found)(partial(_sample, found, record))
    _count(record, _UNKNOWN if name == generation.LOOP else _OTHER_MODE)
    return found


def _count(record: Record, reason: str | None) -> None:
    record.add(_ENTRY)
    if reason is None:
        record.calls[KIND] += 1
    else:
        record.count_fallback(KIND, reason)


def _sample(loop: Any, record: Record, model: Any, input_ids: Tensor, /, **given: Any) -> Any:
    criteria, config, kept = given["stopping_criteria"], given["generation_config"], Kept.of(model, record)
    callbacks = has_callbacks((*given["logits_processor"], *criteria, given.get("streamer")))
    static = name_of_unseen_cache(given)
    static = (
        None if static and (kept.is_left_to_compiler(model) or asks_for_compiler(model, config)) else static
    )
    has_cache = static or any(map(is_dynamic_cache, given.values()))
    if reason := _obstacle(model, given) or (None if has_cache else NOT_DYNAMIC):
        _count(record, reason)
        with closing(WithOwnForwards(model, kept)) as stand_in:
            return loop(model if callbacks else stand_in, input_ids, **given)
    given |= {static: dynamic_cache_for(model)} if static else {}
    decoder = Decoder(model, kept, criteria.max_length - input_ids.shape[1] - 1, has_callbacks=callbacks)
    try:
        return run_loop(loop, model, kept, decoder, input_ids, given)
    finally:
        decoder.close(is_returned=config.return_dict_in_generate)
        if static and decoder.refusal not in (None, NO_MEMORY):
            kept.leave_to_compiler(model)
        _count(record, decoder.refusal or (None if decoder.has_replayed else _SHORT))


def _obstacle(model: Any, given: Mapping[str, Any]) -> str | None:
    if given.get("synced_gpus"):
        return _IN_STEP
    has_known_inputs = all(is_librarys(getattr(model, name)) for name in MAKE_INPUTS)
    return None if has_known_inputs and given["stopping_criteria"].max_length is not None else _UNKNOWN
