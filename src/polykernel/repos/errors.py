"""Why a repository is refused. Each error is also of the built-in type that `kernels` raises in its place."""


class RepositoryError(ValueError):
    """A repository, or a file that describes one, cannot be used. The message names the cause."""


class DigestError(RepositoryError, RuntimeError):
    """A build's files are not the ones that were published."""
