"""Linear layers that share an autograd node with what comes before them. `kernelize` uses them.

They are for eager calls only, where `may_fuse` allows. The GEMMs are torch's own.
"""

from .conditions import has_kernel, may_fuse
from .gated import gated_mlp, project_gated
from .shared import project_shared
