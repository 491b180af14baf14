import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _softcap(x, out, count, cap, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(x + offsets, mask=offsets < count).to(tl.float32) / cap
    tl.store(out + offsets, cap * (2 * tl.sigmoid(2 * scaled) - 1), mask=offsets < count)


def launch(x: torch.Tensor, cap: float) -> torch.Tensor:
    out = torch.empty_like(x)
    _softcap[(triton.cdiv(x.numel(), BLOCK),)](x, out, x.numel(), cap, BLOCK)
    return out
