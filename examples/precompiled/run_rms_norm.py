"""Run what compile_rms_norm.py wrote, on an Intel GPU, with no Triton.

Usage: run_rms_norm.py FOLDER
"""

import json
import sys
from pathlib import Path

import torch

from polykernel import spirv


def load_rms_norm(folder, dtype):
    name = str(dtype).removeprefix("torch.")
    options = json.loads((folder / "rms_norm.json").read_text(encoding="utf-8"))[name]
    kernel = spirv.Module(folder / f"rms_norm_{name}.spv").kernel("rms_norm")

    def rms_norm(x, weight, eps=1e-6):
        """For a matrix whose rows are dense."""
        out, (rows, width) = x.new_empty(x.shape), x.shape
        kernel.launch(rows, x, weight, out, x.stride(0), width, eps, **options)
        return out

    return rms_norm


def main(folder):
    x, weight = torch.randn(8, 3000, device="xpu"), torch.randn(3000, device="xpu")
    expected = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight
    error = (load_rms_norm(folder, x.dtype)(x, weight) - expected).abs().max().item()
    print(f"The largest difference from PyTorch is {error:.1e}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
