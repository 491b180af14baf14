"""Attention without a dense mask, entered through transformers' mask and attention interfaces."""

from .calls import KIND, attention_for
from .masks import Mask, is_mask_function, mask_function_for
