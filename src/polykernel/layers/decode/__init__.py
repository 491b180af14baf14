"""`generate` with each token's step as one CUDA graph. The loop and the sampling stay transformers'."""

from .entry import generate
