"""plan, check and verify."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import polykernel
from polykernel import ops
from polykernel.ops.catalogue import CATALOGUE
from polykernel.runtime.backends import ON_TORCHS_KERNELS

pytest.importorskip("triton")


def compiling(*arguments):
    """In a process of its own: kernels that were defined for the interpreter cannot be compiled."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "polykernel", "check", "--json", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.returncode, json.loads(done.stdout or done.stderr)


@pytest.mark.parametrize("chip", ["sm_90", "sm_75", "gfx942", "gfx1201", "pvc", "Ascend910B1"])
@pytest.mark.slow
def test_every_operator_has_a_plan_within_the_budget(command, chip):
    found = json.loads(command("plan", "--target", chip, "--json").out)
    # Scans need tensor cores, and RDNA's registers do not hold the models' heads.
    scans = {"gated_delta_rule", "gated_delta_step", "ssd_scan", "ssd_step"}
    without = {*ON_TORCHS_KERNELS, *(scans if chip in ("sm_75", "gfx1201") else ())}
    assert {plan["operator"] for plan in found["plans"]} == set(CATALOGUE) - without
    assert all(
        0 < plan["on_chip_bytes"] <= found["budget_bytes"] <= found["on_chip_bytes"]
        for plan in found["plans"]
    )
    assert all(plan["why"] and 0 < plan["grid"] <= found["chip"]["max_grid"] for plan in found["plans"])
    assert ops.silu(torch.empty(2, device="meta")).is_meta  # The stand-in is gone.


def test_the_plans_reach_every_kernel(command):
    planned = {
        plan["kernel"] for plan in json.loads(command("plan", "--target", "sm_90", "--json").out)["plans"]
    }
    sources = [path.read_text() for path in Path(ops.__file__).parent.glob("*/triton*.py")]
    defined = {part.split("(")[0] for source in sources for part in source.split("@kernel\ndef ")[1:]}
    assert planned == defined


def test_a_plan_follows_the_buffers_size(command, monkeypatch):
    monkeypatch.setenv("ASCEND_UB_CAPACITY_BITS", str(8 * 2**16))
    arguments = "plan", "--target", "Ascend910B4", "--operator", "swiglu"
    out = command(*arguments).out
    assert "64 KiB on chip, from ASCEND_UB_CAPACITY_BITS" in out and "1 x 512" in out
    assert command(*arguments, "--on-chip-bytes", 100).is_refusal("swiglu", "no tile", "the argument")
    monkeypatch.setenv("ASCEND_UB_CAPACITY_BITS", "lots")
    assert command(*arguments).is_refusal("ASCEND_UB_CAPACITY_BITS", "'lots'")


def test_an_operator_on_torchs_kernels_has_no_plan_and_is_verified(native_device, command):
    chosen = "--operator", "varlen_attention"
    assert "need no plan" in command("plan", "--target", "sm_90", *chosen).out
    found = json.loads(command("verify", "--device", native_device, *chosen, "--json").out)
    assert found["passed"] and {verdict["backend"] for verdict in found["verdicts"]} == {"torch"}


def test_unknown_names(command):
    assert command("plan", "--target", "sm_1").is_refusal("'sm_1'", "sm_90", "Ascend910B4")
    assert command("verify", "--operator", "nothing").is_refusal("'nothing'", "rms_norm")
    assert command("verify", "--device", "tpu").is_refusal("'tpu'")


@pytest.mark.slow
def test_kernels_compile_with_wide_loads_and_no_spills():
    status, found = compiling("--target", "sm_90", "gfx942", "gfx1100", "--operator", "swiglu", "rope")
    usages = [kernel["usage"] for target in found["targets"] for kernel in target["kernels"]]
    assert (status, found["status"], len(usages) > 8) == (0, "passed", True)
    assert all(usage["registers"] > 8 and usage["spilled_bytes"] == 0 for usage in usages)
    assert all(128 in usage["load_bits"] for usage in usages)


@pytest.mark.slow
def test_a_spill_fails_and_an_absent_tool_is_not_a_pass():
    status, found = compiling("--target", "sm_80", "--operator", "layer_norm", "--on-chip-bytes", str(2**21))
    faults = [kernel["usage"]["faults"] for kernel in found["targets"][0]["kernels"]]
    assert status == 1 and any("spills" in fault.get("resources", "") for fault in faults)
    status, found = compiling("--target", "Ascend910B4", "pvc", "--operator", "silu")
    stages = [stage for target in found["targets"] for stage in target["stages"]]
    assert status == 3 and [stage["status"] for stage in stages] == ["not checked"] * 3
    assert all("make check-vendors" in stage["reason"] for stage in stages)


@pytest.mark.parametrize(
    ("log", "buffered", "fault"),
    [
        ("error: External hivmc run fails", True, None),
        (
            "set enable-auto-multi-buffer to false\nerror: External hivmc run fails",
            False,
            "without double buffering",
        ),
        (
            "error: ub overflow, requires 3670016 bits while 1572864 bits available!",
            None,
            "needs 458752 bytes",
        ),
        ("error: unknown operation", None, "unknown operation"),
        ("", None, "failed"),
    ],
)
def test_reading_ascends_memory_plan(log, buffered, fault):
    from polykernel.measure.check.ascend import read_memory_plan

    usage = read_memory_plan(log)
    assert usage.double_buffered is buffered
    assert fault in usage.faults["memory plan"] if fault else not usage.faults


def test_verify_passes_and_names_the_system(native_device, command):
    outcome = command("verify", "--device", native_device, "--operator", "swiglu", "rms_norm")
    assert outcome.status == 0 and "102 of 102 samples passed" in outcome.out
    assert f"torch {torch.__version__.split('+')[0]}" in outcome.out


def wrong_gradient(x):
    return ops.silu(x) + 0.01 * (x - x.detach())


def crashing(x):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (wrong_gradient, "gradient 0 disagrees"),
        (crashing, "no such kernel"),
        (lambda x: ops.silu(x) / 0 * 0, "by nan"),
    ],
)
def test_verify_reports_each_failure(command, monkeypatch, function, words):
    function.__name__ = "silu"
    monkeypatch.setitem(CATALOGUE, "silu", replace(CATALOGUE["silu"], function=function))
    outcome = command("verify", "--device", "cpu", "--operator", "silu", "gelu", "--dtype", "fp32")
    assert outcome.status == 1 and words in outcome.out and "FAILED gelu" not in outcome.out


def test_verify_does_not_pass_the_reference_or_trust_a_wrong_eager(command, monkeypatch):
    arguments = "verify", "--device", "cpu", "--operator", "silu", "--dtype", "fp32"
    with polykernel.use_backend("reference"):
        outcome = command(*arguments)
    assert outcome.status == 3 and "NOT CHECKED" in outcome.out

    def silu(x):
        return ops.silu(x) if x.dtype == torch.float64 else 0 * x

    monkeypatch.setitem(CATALOGUE, "silu", replace(CATALOGUE["silu"], function=silu, reference=silu))
    assert command(*arguments).status == 1
