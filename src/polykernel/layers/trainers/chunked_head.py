"""TRL's `fused_lm_head=True`, with our kernels in place of its chunked function, and without the pads.

All else is TRL's own code, in a copy that finds our stand-in among its globals. Its results are zero wherever
there is no label, so no caller could read a pad.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial, update_wrapper
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._compat.parallel import is_partitioned
from ...ops._context import runs_directly
from ...ops.loss import autocast_head, runs_in_chunks
from ...ops.loss.layout import Formula
from ...ops.loss.loop import IGNORED
from ...ops.loss.scores import linear_scores
from ..binding import rebind
from ..calls import count_call, count_fallback
from ..decorators import with_globals
from ..logits import KIND
from ..outer import STANDS_FOR, without_wrappers
from ..padding import pads_unread
from ..record import Outcome, record_of
from .confirming import CLASSES, LENGTH, ROWS, WIDTH, Numbers, why_not_alike

# Among a model's resources: whether TRL's head runs on ours, or else why not; and the forward last looked at.
VERDICT, _SEEN = "trl's head", "wrapped forward"
KEEPS_PADS = "keeps its pads under TRL's head"
_FUNCTION, _LEAVES_OUT_IGNORED, _SWITCH = "_ChunkedLogProbFunction", "_use_triton", "fused_lm_head"
_READ = {"hidden", "weight", "bias", "targets", "temperature", "final_logit_softcapping", "logit_scale"}
_READ |= {"outputs", "chunk_size"}
_UNKNOWN = "this release of TRL makes its loss in a way that is not known"
_OPTIONS = "TRL's head had an option that ours lacks, such as a sampling mask or an fp32 cast"
_UNCOVERED = "the head's weight was partitioned, or not a tensor that the kernel takes"


def with_our_head(model: nn.Module, wrapper: FunctionType) -> Callable[..., Any]:
    """What takes the place of TRL's wrapper."""
    if (record := record_of(model)) is None or record.request is None:
        return wrapper
    if VERDICT not in record.resources:
        record.resources[VERDICT] = record.request.why_not_built_in(KIND) or _why_not(wrapper)
    if record.resources[VERDICT]:
        return wrapper
    if not any(each.kind == KIND and each.replaced for each in record.outcomes):
        record.add(Outcome(KIND, True, "under TRL's trainers", by_a_call=True))
    theirs = wrapper.__globals__[_FUNCTION]

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get(_SWITCH) or is_compiling() or wrapper.__globals__[_FUNCTION] is not theirs:
            return wrapper(self, *args, **kwargs)
        keeps_pads = (own := record_of(self)) is not None and KEEPS_PADS in own.resources
        with pads_unread(
            {} if keeps_pads else {self.base_model: self}, kwargs.get("labels"), kwargs.get("shift_labels")
        ):
            return _on_ours(wrapper, self)(self, *args, **kwargs)

    vars(update_wrapper(forward, wrapper))[STANDS_FOR] = wrapper
    return forward


def follow_wrappers(model: nn.Module) -> None:
    """For a model whose forward others have wrapped, or unwrapped, since `kernelize`."""
    record = record_of(model)
    if record is not None and record.resources.get(_SEEN) != (found := id(vars(model)["forward"])):
        with without_wrappers([model], with_our_head):
            rebind(model)
        record.resources[_SEEN] = id(vars(model).get("forward", found))


def keep_trls_head(model: nn.Module, reason: str) -> None:
    if (record := record_of(model)) is not None:
        record.resources[VERDICT] = reason
        with without_wrappers([model]):
            pass


def _on_ours(wrapper: FunctionType, model: Any) -> FunctionType:
    names = wrapper.__globals__
    stand_in: dict[str, Any] = {_FUNCTION: SimpleNamespace(apply=partial(_scores, model, names[_FUNCTION]))}
    if _LEAVES_OUT_IGNORED in names:  # On the CPU, TRL would score the prompts and the pads too.
        stand_in[_LEAVES_OUT_IGNORED] = lambda device: (
            device.type == "cpu" or names[_LEAVES_OUT_IGNORED](device)
        )
    return with_globals(wrapper, stand_in)


def _scores(model: Any, theirs: Any, *args: Any) -> Any:
    parameters = _parameters(theirs.forward)
    given = {name: each.default for name, each in parameters.items()} | dict(
        zip(parameters, args, strict=False)
    )
    if isinstance(found := _head_of(given), str):
        count_fallback(model, KIND, found)
        return theirs.apply(*args)
    count_call(model, KIND)
    temperature, targets, wanted = given["temperature"], given["targets"], given["outputs"]
    scale, cap = given["logit_scale"] / temperature, (given["final_logit_softcapping"] or 0) / temperature
    scores = linear_scores(found, targets, Formula(IGNORED, 0.0, scale, cap))
    return (
        scores.log_probs,
        scores.entropies if "entropy" in wanted else None,
        scores.collisions.log() if "log_sum_sq_probs" in wanted else None,
        scores.means if "mean_logits" in wanted else None,
        scores.predictions == targets if "is_top1" in wanted else None,
        None,
    )


@cache
def _parameters(forward: Any) -> Mapping[str, inspect.Parameter]:
    return dict([*inspect.signature(forward).parameters.items()][1:])


def _head_of(given: Mapping[str, Any]) -> Any:
    """Or the reason why TRL's own function must run."""
    x, weight, bias, cap = map(given.__getitem__, ("hidden", "weight", "bias", "final_logit_softcapping"))
    is_usual = given["logit_scale"] > 0 and given["temperature"] > 0 and (cap is None or cap > 0)
    if not is_usual or any(value is not None for name, value in given.items() if name not in _READ):
        return _OPTIONS
    if x.numel() == 0:
        return "no token had a label"
    if is_partitioned(weight) or not (runs_directly([x, weight, bias]) and runs_in_chunks(x, weight, bias)):
        return _UNCOVERED  # DeepSpeed's is whole only during this call.
    head = autocast_head(x, weight, bias)
    return head if all(each is None or each.dtype == head.input.dtype for each in head) else _OPTIONS


def _why_not(wrapper: FunctionType) -> str | None:
    """The whole wrapper runs, with this trainer's temperature and outputs, on a stand-in for the model."""
    if _FUNCTION not in wrapper.__code__.co_names or _SWITCH not in wrapper.__code__.co_varnames:
        return _UNKNOWN
    return why_not_alike(_trial, _on_ours(wrapper, SimpleNamespace()), wrapper)


def _trial(forward: Any, numbers: Numbers) -> dict[str, Tensor]:
    hidden = numbers.variable(ROWS, LENGTH, WIDTH)
    head = SimpleNamespace(weight=numbers.variable(CLASSES, WIDTH), bias=numbers.variable(CLASSES))
    labels = numbers.labels()
    labels[0, 1] = torch.addmv(head.bias, head.weight, hidden[0, 0]).argmax()

    def decoder(**_: object) -> object:
        return SimpleNamespace(last_hidden_state=hidden, router_logits=())

    model = SimpleNamespace(base_model=decoder, model=decoder, get_output_embeddings=lambda: head)
    return dict(forward(model, labels=labels, **{_SWITCH: True}))
