"""Noticing a write to a tensor, and outlasting one."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from . import private, probe
from .modes import in_default_stream

lazy_clone: Any = private("torch:_lazy_clone", None)
storage_address: Any = private("torch._C:_storage_address", None)
storage_users: Any = private("torch._C:_storage_Use_Count", None)
_set_creation_meta: Any = private("torch._C._autograd:_set_creation_meta", None)
_DEFAULT_META = private("torch._C._autograd:CreationMeta.DEFAULT", None)
_ON_TENSORS = attrgetter("_version", "_base", "_fix_weakref")
_HAS_VERSIONS = probe("torch:Tensor._version", lambda: _ON_TENSORS(Tensor))
# Without this, a copy must be made at once.
COPIES_ON_WRITE = _HAS_VERSIONS and None not in (lazy_clone, storage_address, storage_users)

# It changes with each write that autograd sees. If that cannot be asked, it is never the same twice.
version_of: Callable[[Tensor], object] = attrgetter("_version") if _HAS_VERSIONS else lambda _: object()


def has_aliases(x: Tensor) -> bool:
    """Whether another tensor than its base, and so perhaps NumPy or DLPack, has its memory."""
    storage, own = x.untyped_storage(), 2 + (x._base is not None)  # `storage` is a user too.
    return bool(storage_users(storage_address(x)) > own or (x.is_cpu and storage.is_shared()))


def copy_on_write(x: Tensor) -> Tensor:
    """A detached copy, which shares the memory of `x` until either is written to, where that is safe.

    The one that is written to then moves, with all of its storage. So nobody may rely on the address, as they
    may for a leaf, or if it `has_aliases`. It is copied on the default stream.
    """
    is_made = COPIES_ON_WRITE and (x if x._base is None else x._base).grad_fn is not None
    if is_made and x.untyped_storage().nbytes() == x.nbytes and in_default_stream(x):
        try:
            return lazy_clone(x.data)  # type: ignore[no-any-return]
        except RuntimeError:  # Its memory is not from torch's allocator.
            pass
    return x.detach().clone()


def unchanged(reference: Callable[[], Any], version: object) -> Any:
    """The tensor behind a weak reference, if it is alive and has that version. Otherwise None."""
    if (tensor := reference()) is None or not _HAS_VERSIONS:
        return None
    tensor._fix_weakref()
    return tensor if tensor._version == version else None


def following_writes(view: Tensor) -> Tensor:
    """For a view that is an autograd function's first output, which raises once its base is written to.

    This one follows the write, as any other view does. Without torch's help it still raises.
    """
    if _set_creation_meta is not None and _DEFAULT_META is not None:
        _set_creation_meta(view, _DEFAULT_META)
    return view


def have_changed(tensors: Sequence[Tensor], versions: list[object]) -> bool:
    """For a check that autograd would make. Where versions cannot be asked, it is not made."""
    return _HAS_VERSIONS and [*map(version_of, tensors)] != versions
