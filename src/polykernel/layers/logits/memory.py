"""The memory of a tensor whose values come later, for code that takes it without an operator."""

import torch
from torch import Tensor

from ..._compat import subclasses
from ..._compat.subclasses import isolated


class Valueless(Tensor):
    def before_sharing(self) -> None:
        """`other.data = self` is about to take its memory."""
        raise NotImplementedError

    # Compiled code breaks its graph at this tensor, so that a loss in it is still fused. Where it may not, it
    # takes as its input the subclass's `computed`: the values, with no graph.

    @subclasses.OnlyForFullGraphs
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> Tensor:
        return inner["computed"]


def share_memory(wrapper: Tensor, values: Tensor) -> None:
    """From now on it has their memory and layout too, for native code."""
    with isolated(), torch.inference_mode(is_inference := wrapper.is_inference()):
        # Only this replaces a storage without reading it, which `forbid_access` has made an error.
        wrapper.data = values.new_empty(0).set_(values) if is_inference else values  # type: ignore[call-overload]
