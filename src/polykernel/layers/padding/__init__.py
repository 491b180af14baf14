"""Running a model's layers on the real tokens of a padded batch alone."""

from .decision import why_kept, zeroes
from .planning import plan_padding
from .unread import pads_unread
