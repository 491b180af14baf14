"""Building a kernel repository from its sources, with the local compilers."""

from .abi import HUB_RULE
from .errors import BuildFailed
from .run import Built, build
