import json
from dataclasses import replace

import pytest
import torch

from polykernel.measure import doctor
from polykernel.ops.catalogue import CATALOGUE
from polykernel.runtime import Choice


@pytest.fixture
def only_the_cpu(monkeypatch):
    monkeypatch.setattr(doctor, "present_devices", lambda: [torch.device("cpu")])


def test_every_operator_runs_on_its_kernel(command, monkeypatch, native_device):
    monkeypatch.setattr(doctor, "present_devices", lambda: [native_device])
    outcome = command("doctor", "--json")
    found = json.loads(outcome.out)
    assert (outcome.status, found["healthy"]) == (0, True)
    expected = {"backend": "cpu" if native_device.type == "cpu" else "triton", "reason": "", "error": None}
    on_torchs = {"varlen_attention": expected | {"backend": "torch"}}
    assert found["devices"][0]["operators"] == dict.fromkeys(CATALOGUE, expected) | on_torchs


def test_what_is_missing_comes_with_its_remedy(command, monkeypatch, only_the_cpu):
    installed = doctor.versions()
    monkeypatch.setattr(doctor, "choose_backend", lambda *_: Choice("reference", "install a compiler"))
    monkeypatch.setattr(doctor, "versions", lambda: installed | {"transformers": None})
    monkeypatch.setattr(doctor.shutil, "which", lambda program: program)
    outcome = command("doctor")
    assert outcome.status == 0
    for words in ("reference: ok", "install a compiler", "pip install transformers", "NVIDIA GPU"):
        assert words in outcome.out


def test_a_wrong_kernel_is_unhealthy(command, monkeypatch, only_the_cpu):
    monkeypatch.setitem(CATALOGUE, "silu", replace(CATALOGUE["silu"], function=torch.relu))
    outcome = command("doctor")
    assert outcome.status == 1
    assert "FAILED on cpu: output 0 disagrees" in outcome.out
