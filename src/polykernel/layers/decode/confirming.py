"""Whether a program gives the model's own numbers."""

from torch import Tensor

from ...recognize.formulas import Refusal

# Of the values' spread. Deep models in half precision differ by a few percent with the order of their sums.
_TOLERANCE, _HALF_TOLERANCE = 1e-2, 0.15


def require_close(ours: Tensor, theirs: Tensor, *, is_half: bool) -> None:
    if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
        is_compared = theirs.isfinite() | (ours != theirs)  # A model may rule tokens out with -inf.
        ours, theirs = (x.float().where(is_compared, 0) for x in (ours, theirs))
        if (ours - theirs).norm() <= (_HALF_TOLERANCE if is_half else _TOLERANCE) * (
            theirs - theirs.mean()
        ).norm():
            return
    raise Refusal("its step gave other logits on a static cache")
