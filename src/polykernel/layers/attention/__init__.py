"""Attention without a dense mask, entered through transformers' mask and attention interfaces."""

from .calls import KIND, attention_for
from .masks import mask_function_for
from .recognition import is_mask_function
