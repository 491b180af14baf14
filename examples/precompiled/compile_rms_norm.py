"""Compile a Triton rms_norm to SPIR-V. It needs Intel's Triton and compiler, and no GPU.

Usage: compile_rms_norm.py FOLDER
"""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

BLOCK, WARPS, SUB_GROUP = 1024, 4, 32
# With a GPU at hand, `triton.runtime.driver.active.get_current_target()` gives these.
PVC = {
    "architecture": 0x30F000700,
    "sub_group_sizes": [16, 32],
    "max_work_group_size": 1024,
    "max_num_sub_groups": 64,
}
TYPES = {"float32": "fp32", "float16": "fp16"}


@triton.jit
def rms_norm(x, weight, out, row_stride, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        value = tl.load(x + row * row_stride + cols, cols < width, 0.0).to(tl.float32)
        squares += value * value
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        value = tl.load(x + row * row_stride + cols, cols < width)
        normed = (value.to(tl.float32) * scale).to(value.dtype)
        tl.store(out + row * width + cols, normed * tl.load(weight + cols, cols < width), cols < width)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    launches = {}
    for dtype, name in TYPES.items():
        signature = dict.fromkeys(("x", "weight", "out"), f"*{name}")
        signature |= {"row_stride": "i64", "width": "i32", "eps": "fp32", "BLOCK": "constexpr"}
        compiled = triton.compile(
            ASTSource(rms_norm, signature, {"BLOCK": BLOCK}),
            target=GPUTarget("xpu", PVC, SUB_GROUP),
            options={"num_warps": WARPS},
        )
        (folder / f"rms_norm_{dtype}.spv").write_bytes(compiled.asm["spv"])
        launches[dtype] = {"warps": compiled.metadata.num_warps, "local_memory": compiled.metadata.shared}
    (folder / "rms_norm.json").write_text(json.dumps(launches), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
