"""Running a model's layers on the real tokens of a padded batch alone."""

from .model import KIND, why_kept
from .planning import plan_padding
