"""NVIDIA's and AMD's compilers, which come with stock Triton, and Intel's, which comes with its own."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends import backends

from ..._compat.triton_compilers import without_oneapi
from ...runtime.triton_launch import Launch
from .results import Usage
from .sass import unwritten_registers
from .toolchain import COMPILE, RESOURCES, Toolchain, compile_for

WIDEST_LOAD = 128
STOCK = "it needs stock Triton, 3.5 or newer: pip install triton"
INTEL = "it needs Intel's Triton, triton-xpu, as in make check-vendors"


class _Stock(Toolchain):
    backend: str

    def missing(self, stage: str) -> str | None:
        return None if self.backend in backends and hasattr(triton, "knobs") else STOCK

    def with_faults(self, launch: Launch, usage: Usage) -> Usage:
        if usage.spilled_bytes:
            usage.faults[RESOURCES] = f"spills {usage.spilled_bytes} bytes"
        elif (usage.shared_bytes or 0) > self.chip.shared_bytes:
            usage.faults[RESOURCES] = f"overflows the {self.chip.shared_bytes} bytes of shared memory"
        elif max(usage.load_bits, default=0) < WIDEST_LOAD and launch.reads_rows:
            usage.faults[RESOURCES] = f"has no load of {WIDEST_LOAD} bits, though its input is aligned"
        return usage


class Nvidia(_Stock):
    backend = "nvidia"

    def examine(self, launch: Launch) -> Usage:
        compiled = compile_for(launch, "cuda", int(self.chip.name.removeprefix("sm_")), self.chip.warp_width)
        ptx = compiled.asm["ptx"]
        # PTX 8.7 is CUDA 12.8's. Disassembling takes a second.
        is_suspect = "wgmma" in ptx and re.search(r"^\.version 8\.[0-7]$", ptx, re.MULTILINE)
        with tempfile.TemporaryDirectory() as folder:
            (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
            command = [
                triton.knobs.nvidia.cuobjdump.path,
                "-res-usage",
                *["-sass"] * bool(is_suspect),
                binary,
            ]
            dump = subprocess.check_output(command, text=True)
        loads = re.findall(r"\bld\.global(?:\.[\w:]+)*?(?:\.v(\d))?\.[bfsu](\d+)\b", ptx)
        bits = [int(count or 1) * int(size) for count, size in loads]
        # cp.async moves 16 bytes, and TMA whole tiles.
        bits += [WIDEST_LOAD] * bool(re.search(r"cp\.async\.(cg|bulk)", ptx))
        registers, stack = _number(r"REG:(\d+)", dump), _number(r"STACK:(\d+)", dump)
        usage = Usage(registers, stack, compiled.metadata.shared, sorted(set(bits)))
        if unwritten := unwritten_registers(dump):
            usage.faults[COMPILE] = f"is miscompiled by ptxas: it reads {unwritten[0]}, which nothing writes"
        return self.with_faults(launch, usage)


class Amd(_Stock):
    backend = "amd"

    def examine(self, launch: Launch) -> Usage:
        compiled = compile_for(launch, "hip", self.chip.name, self.chip.warp_width)
        code = compiled.asm["amdgcn"]
        # CDNA names a load by its words, and RDNA by its bits.
        loads = re.findall(r"\b(?:global|buffer)_load_(?:lds_)?(?:dword(?:x(\d))?|(\w*short))", code)
        widths = {16 if short else 32 * int(count or 1) for count, short in loads}
        widths |= set(map(int, re.findall(r"\b(?:global|buffer)_load_(?:d16_(?:hi_)?)?[biu](\d+)", code)))
        registers, scratch = _number(r"\.vgpr_count:\s+(\d+)", code), _number(r"; ScratchSize: (\d+)", code)
        return self.with_faults(launch, Usage(registers, scratch, compiled.metadata.shared, sorted(widths)))


class Intel(Toolchain):
    """Up to SPIR-V. The driver makes the machine code, and so allocates the registers."""

    stages = (COMPILE,)

    def missing(self, stage: str) -> str | None:
        return None if "intel" in backends else INTEL

    def examine(self, launch: Launch) -> Usage:
        properties = {"sub_group_sizes": [16, 32], "max_work_group_size": 1024, "max_num_sub_groups": 64}
        with without_oneapi(backends["intel"].compiler, self.chip.name):
            compiled = compile_for(launch, "xpu", properties, self.chip.warp_width)
        loads = re.findall(
            r"load (?:<(\d+) x )?(?:i(\d+)|(half|bfloat)|float)>?, ptr addrspace\(1\)", compiled.asm["llir"]
        )
        bits = sorted({int(count or 1) * int(size or (16 if half else 32)) for count, size, half in loads})
        usage = Usage(shared_bytes=compiled.metadata.shared, load_bits=bits)
        if not compiled.asm["spv"]:
            usage.faults[COMPILE] = "gives no SPIR-V"
        elif compiled.metadata.shared > self.chip.shared_bytes:
            usage.faults[COMPILE] = f"overflows the {self.chip.shared_bytes} bytes of local memory"
        return usage


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise ValueError(f"the compiler's report lacks {pattern!r}")
    return int(found[1])
