"""Kernel repositories, in the format of Hugging Face's `kernels`."""
