"""How a build goes wrong once its manifest is read."""


class BuildFailed(Exception):
    """The kernel's code does not compile, link or load. The message ends with what the tool printed."""


class Unbuildable(Exception):
    """One backend cannot be built on this machine, which need not stop the others."""
