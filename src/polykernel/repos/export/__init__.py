"""polykernel's own kernels as a source-only kernel repository.

The repository is a copy of the parts that operators need, whose imports are all relative, and of the two
modules here that give them the interface that users of `kernels` know.
"""

from .run import export
