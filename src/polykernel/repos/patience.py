"""A time limit for huggingface_hub's questions to the Hub, most of which take none and wait for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any

# When each address was first asked for. None outside `time_limit`, as other libraries share the client.
_asked: ContextVar[dict[str, float] | None] = ContextVar("asked", default=None)


@contextmanager
def time_limit() -> Iterator[None]:
    """Each question of this thread gets `HF_HUB_ETAG_TIMEOUT` of silence, and no retry after that time."""
    from huggingface_hub import get_session

    hooks = get_session().event_hooks["request"]
    if _limit not in hooks:
        hooks.append(_limit)
    token = _asked.set({})
    try:
        yield
    finally:
        _asked.reset(token)


def _limit(request: Any) -> None:
    from huggingface_hub import constants

    asked, seconds, now = _asked.get(), constants.HF_HUB_ETAG_TIMEOUT, monotonic()
    # A file's content has limits of its own, and is rightly resumed however long it has taken.
    if asked is None or not (request.method == "HEAD" or _is_api(request.url.path)):
        return
    if now - asked.setdefault(str(request.url), now) >= seconds:
        raise TimeoutError(f"no answer within {seconds} seconds")
    request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), seconds)


def _is_api(path: str) -> bool:
    return "/api/kernels/" in path or "/api/organizations/" in path
