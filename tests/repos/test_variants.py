"""The names of build variants, and which one a system gets."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from polykernel import Device
from polykernel.repos.resolution import VariantAccepted, decide
from polykernel.repos.system import described_system, this_system
from polykernel.repos.variants import parse_variant

LINUX = "torch=2.13 python=3.12 machine=x86_64 os=linux cxx11=yes free-threaded=no"
MAC = "metal machine=arm64 os=darwin"
ABI3 = "cpython-3.9-abi3"


def system(words):
    return replace(described_system([LINUX, words]), tvm_ffi=(0, 1))


@pytest.mark.parametrize(
    ("words", "compact", "dotted"),
    [
        ("cuda=12.9", "torch213-cxx11-cu128-x86_64-linux", f"torch-2.13-cxx11-cuda-12.8-{ABI3}-x86_64-linux"),
        ("rocm=7.14", "torch213-rocm714-x86_64-linux", f"torch-2.13-rocm-7.14-{ABI3}-x86_64-linux"),
        ("xpu=2025.3", "torch213-xpu20253-x86_64-linux", f"torch-2.13-xpu-2025.3-{ABI3}-x86_64-linux"),
        ("npu=8.2", "torch213-cann82-x86_64-linux", f"torch-2.13-cann-8.2-{ABI3}-x86_64-linux"),
        (f"{MAC} macos=26", "torch213-metal-aarch64-darwin", f"torch-2.13-metal-{ABI3}-aarch64-darwin"),
        ("cpu", "torch-stable-abi29-cpu-x86_64-linux", f"torch-stable-abi-2.9-cpu-{ABI3}-x86_64-linux"),
        ("cpu", "tvm-ffi01-cpu-x86_64-linux", f"tvm-ffi-0.1-cpu-{ABI3}-x86_64-linux"),
    ],
)
def test_both_grammars_say_the_same(words, compact, dotted):
    assert replace(parse_variant(compact), compact=False) == parse_variant(dotted)
    here = system(words)
    for name in (compact, dotted, str(here.compiled_variant())):
        assert decide(["torch-universal", name], here)[0] == VariantAccepted(parse_variant(name))


def test_order_of_preference():
    names = [
        "torch-stable-abi211-cu126-x86_64-linux",
        "torch-stable-abi29-cu128-x86_64-linux",
        "torch-2.13-cuda-12.8-cpython-3.12-abi3-x86_64-linux",
        "torch213-cu128-x86_64-linux",
        "torch213-cu126-x86_64-linux",
        "torch213-cxx11-cu128-x86_64-linux",
        "tvm-ffi01-cu128-x86_64-linux",
        "torch-cuda",
        "torch-universal",
    ]
    assert decide(names[::-1], system("cuda=12.8")) == [VariantAccepted(parse_variant(x)) for x in names]


def test_ascend_takes_both_of_its_names():
    decisions = decide(["torch-universal", "torch-npu", "torch-cann"], system("cann"))
    assert decisions == [VariantAccepted(parse_variant(f"torch-{x}")) for x in ("cann", "npu", "universal")]


@pytest.mark.parametrize(
    ("words", "name", "reason"),
    [
        ("xpu", "torch-cuda", "built for cuda, this system is xpu"),
        ("cuda=12.6", "torch213-cu128-x86_64-linux", "cuda 12.8 or a newer 12.x, this system has 12.6"),
        ("cuda=13.0", "torch213-cu128-x86_64-linux", "cuda 12.8 or a newer 12.x, this system has 13.0"),
        ("xpu=2025.3", "torch213-xpu20252-x86_64-linux", "built for xpu 2025.2, this system has 2025.3"),
        ("cann", "torch213-cann82-x86_64-linux", "cann 8.2, which this torch was not built for"),
        ("cpu", "torch29-cpu-x86_64-linux", "built for torch 2.9, this system has 2.13"),
        ("cpu", "torch-stable-abi214-cpu-x86_64-linux", "torch 2.14 or newer, this system has 2.13"),
        ("cpu", "torch213-cxx98-cpu-x86_64-linux", "the cxx98 ABI"),
        ("cpu", "torch213-cpu-aarch64-linux", "built for aarch64 linux, this system is x86_64 linux"),
        ("cpu", "torch-2.13-cpu-cpython-3.13-abi3-x86_64-linux", "Python 3.13 or newer"),
        ("cpu free-threaded=yes", "torch213-cpu-x86_64-linux", "free-threaded"),
        (f"{MAC} macos=15.5", "torch213-metal-aarch64-darwin", "macOS 26.0 or newer, this system has 15.5"),
        (MAC, "mlx-metal", "MLX"),
        ("cpu", "torch213-cu-x86_64-linux", "not the name"),
        ("cpu", "..", "not the name"),
    ],
)
def test_reasons(words, name, reason):
    [decision] = decide([name], system(words))
    assert decision.variant.variant_str == name
    assert reason in decision.reason


PIECES = "torch torch213 torch209 stable abi abi29 tvm ffi ffi01 sdk 2.13 cxx11 cu128 cuda 12.8 cpu"
PIECES += f" x86_64-linux {ABI3} .. / *"


@given(
    st.lists(
        st.lists(st.sampled_from(PIECES.split()), max_size=5).map("-".join) | st.text("é-.\n0"), unique=True
    )
)
def test_every_name_gets_one_decision_whatever_their_order(names):
    here = system("cuda=12.8")
    decisions = decide(names, here)
    assert sorted(each.variant.variant_str for each in decisions) == sorted(names)
    assert decisions == decide(names[::-1], here)


def test_a_backend_is_named_by_any_form_of_device(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    for device in (None, "cuda", "cuda:0", torch.device("cuda", 1), Device("cuda")):
        assert str(this_system(device)).startswith("cuda 12.8,")
    assert [this_system(name).backend for name in ("cpu", "mps", "npu:0")] == ["cpu", "metal", "cann"]
    assert this_system("xpu").backend_version is None
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0.1-abc")
    assert this_system("cuda").backend == "rocm"
