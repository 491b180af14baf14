"""`generate` with each token's step as one CUDA graph. The loop, the sampling and the outputs stay transformers'."""

from .loop import generate
