"""Which known formula a module or function computes: trace it, match the trace, confirm with numbers."""

from .composition import compose
from .facts import facts_hold, read
from .formulas import Activation, ComposedNorm, Experts, Formula, GroupNorm, Norm, Rope, Unrecognized
from .recognizer import Recognizer, candidate_kind
from .rotation import rotate, standard_table
