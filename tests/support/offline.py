"""Compile the kernels of every benchmark shape for sm_90, with no GPU, and print one JSON line for each.

Run it in a process of its own: kernels defined for the interpreter cannot be compiled.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import polykernel
from polykernel.hardware import nvidia_chip, vendors
from polykernel.ops import _routine
from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.ops.loss import rows
from polykernel.runtime import backends, triton_launch, triton_math  # noqa: F401 (before the patches below)
from support.accuracy import leaves, tensors_of

POINTER_TYPES = {
    torch.int32: "*i32",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
}


class Untouched(Maker):
    """Tensors of any size at no cost, since nothing reads them."""

    def __call__(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype)


def launches_of(function, args, kwargs, constants=0):
    """What forward and backward would launch on an H100."""
    launches, build = [], _routine.build_program

    def record(plan, *rest, **options):
        launches.extend(step for step in plan.steps if isinstance(step, triton_launch.Launch))
        plan.steps = []
        return build(plan, *rest, **options)

    vendors.describe.cache_clear()
    with (
        mock.patch.object(_routine, "build_program", record),
        mock.patch.object(rows, "build_program", record),
        mock.patch.object(vendors, "INTERPRETER", nvidia_chip("H100", 132, 227 * 1024, 90)),
        mock.patch.object(backends, "interpreting", return_value=True),
        mock.patch.object(triton_launch, "interpreting", return_value=True),
        mock.patch.object(triton_launch, "device_kind", return_value="cuda"),
        mock.patch.object(torch, "mm"),
        mock.patch.object(torch.Tensor, "addmm_"),
        polykernel.use_backend("triton"),
    ):
        args = leaves(args, range(len(args) - constants))
        outputs, inputs = tensors_of(function(*args, **kwargs)), args[: len(args) - constants]
        torch.autograd.grad(outputs, inputs, [torch.empty_like(output) for output in outputs])
    return launches


def compile_launch(launch):
    names, constants, aligned = launch.kernel.arg_names, dict(launch.constants), {}
    types = {
        name: str(parameter.annotation) for name, parameter in zip(names, launch.kernel.params, strict=True)
    }
    for name, blocks in zip(names, launch.blocks, strict=False):
        types[name] = f"tensordesc<{POINTER_TYPES[blocks.buffer.dtype][1:]}{list(blocks.shape)}>"
    for index, buffer in enumerate(launch.pointers, len(launch.blocks)):
        types[names[index]] = POINTER_TYPES[buffer.dtype] if buffer else "constexpr"
        if buffer is None:
            constants[names[index]] = None
        elif buffer.aligned:
            aligned[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(launch.kernel, types, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=launch.options)


def cuobjdump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def summary(launch):
    compiled = compile_launch(launch)
    registers, stack = map(
        int, re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(compiled, "-res-usage")).groups()
    )
    loads = re.findall(r"\bld\.global(?:\.L\d::\w+)*(?:\.v(\d))?\.b(\d+)", compiled.asm["ptx"])
    sizes = [int(count or 1) * int(bits) for count, bits in loads]
    # The loss kernels also read a few numbers for each row, one at a time.
    scalars = launch.kernel.__name__ in (
        "token_losses",
        "rescale_in_place",
        "target_logits",
        "normalise",
        "finish",
    )
    if launch.blocks:  # The copy engine loads those.
        sizes = [128]
    return {
        "kernel": launch.kernel.__name__,
        "registers": registers,
        "spilled": stack,
        "load_bits": max(sizes) if scalars else min(sizes),
    }


def _calls(workload, sample):
    """A head takes other kernels for few tokens than for many."""
    if not workload.products:
        return [(sample.args, sample.kwargs)]
    x, weight, target = sample.args
    return [((x[:tokens], weight, target[:tokens]), {"workspace_bytes": 2**30}) for tokens in (2, 1024)]


def main(names):
    make = Untouched(torch.device("cpu"), torch.bfloat16)
    for name in names or CATALOGUE:
        entry = CATALOGUE[name]
        for workload in entry.workloads["gpu"]:
            sample = workload.build(make)
            for args, kwargs in _calls(workload, sample):
                for launch in launches_of(entry.function, args, kwargs, workload.constants):
                    print(
                        json.dumps({"operator": name, "shape": workload.shape, **summary(launch)}), flush=True
                    )


if __name__ == "__main__":
    main(sys.argv[1:])
