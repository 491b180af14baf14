"""Attention without a dense mask, entered through transformers' mask and attention interfaces."""

from .calls import KIND
from .masks import mask_function_for
from .recognition import is_mask_function
