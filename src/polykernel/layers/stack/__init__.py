"""What is decided for a model's list of layers as a whole: offloading checkpoints, and CUDA graphs."""

from .planning import plan_stacks
