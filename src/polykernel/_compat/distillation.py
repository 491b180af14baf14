"""The method and the function in which TRL's DistillationTrainer makes its loss. Either may be missing."""

LOSS_METHOD, DIVERGENCE = "_compute_loss", "_chunked_divergence_loss"
