"""Whose code may be imported."""

from collections.abc import Collection

from .cache import CachedCommit, RepoCache
from .errors import RepositoryError
from .hub import HubCommit

# True for everybody's, or the repositories to trust besides those of the Hub's trusted publishers.
Trust = bool | Collection[str]

# Hugging Face's own. It matters only without the Hub, in a cache that another program has filled.
_KNOWN_PUBLISHER = "kernels-community"


def checked_trust(trust: Trust) -> bool | frozenset[str]:
    if isinstance(trust, bool):
        return trust
    if not isinstance(trust, (list, tuple, set, frozenset)) or not all(isinstance(x, str) for x in trust):
        raise TypeError(f"trust_remote_code must be a bool or a list of repositories; got {trust!r}")
    return frozenset(trust)


def require_trust(source: HubCommit | CachedCommit, trust: bool | frozenset[str]) -> None:
    repo_id = source.origin.repo_id
    if trust is True or repo_id in (trust or ()):
        return
    if isinstance(source, HubCommit):
        if source.publisher_is_trusted():
            return
        problem = f"{repo_id} is not from a trusted publisher"
    elif RepoCache(repo_id).is_trusted() or repo_id.partition("/")[0] == _KNOWN_PUBLISHER:
        return
    else:
        problem = f"{source} is not known to be from a trusted publisher"
    raise RepositoryError(f"{problem}; to run its code anyway, pass trust_remote_code=[{repo_id!r}]")
