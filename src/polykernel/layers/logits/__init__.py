"""Logits that are computed only if somebody reads them, so that the head can be fused with its loss."""

from .deferred import KIND, count_own_loss
from .head import NO_LABELS, call_head, call_linear, has_loss, loss_follows
