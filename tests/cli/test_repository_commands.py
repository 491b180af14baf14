import json

import pytest

from support.repositories import REPO, answering, builds, write

COMPILED = "torch29-cxx11-cu126-aarch64-linux"
TABLE = "[tool.kernels.dependencies]\n"


def test_variants(command, hub, tmp_path):
    hub.publish(REPO, write(tmp_path, builds("torch-cuda", COMPILED)))
    for repository in ([REPO], [REPO, "--version", 1], [tmp_path]):
        outcome = command("variants", *repository, "--system", "xpu")
        assert outcome.status == 1
        assert "torch-cuda built for cuda, this system is xpu" in " ".join(outcome.out.split())
    system = "cuda=12.8,torch=2.9", "machine=aarch64", "os=linux"
    outcome = command("variants", REPO, "--json", "--system", *system)
    found = json.loads(outcome.out)
    assert (outcome.status, found["chosen"]) == (0, COMPILED)
    assert found["variants"][1] == {"variant": "torch-cuda", "fits": True, "reason": None}
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (f"{REPO} --system gpu", "rocm"),
        (f"{REPO} --system cuda=new", "'cuda=new'"),
        (f"{REPO} --system cxx11=maybe", "cxx11=yes"),
        (f"{REPO} --version 3", "it has 1"),
        (f"{REPO}-absent", "no kernel repository"),
        ("./absent", "no folder"),
        (". --version 1", "is a folder"),
    ],
)
def test_variants_refuses(command, hub, arguments, word):
    hub.publish(REPO, answering(1))
    assert command("variants", *arguments.split()).is_refusal(word)


def test_lock(command, hub, tmp_path, monkeypatch):
    commit = hub.publish(REPO, answering(1))
    (tmp_path / "pyproject.toml").write_text(f'{TABLE}"{REPO}" = 1')
    monkeypatch.chdir(tmp_path)
    assert commit in command("lock").out
    pins = json.loads(command("lock", tmp_path, "--json").out)["kernels"]
    assert pins == [{"repo_id": REPO, "ref": "v1", "commit": commit, "needed_by": None}]
    hub.stop()
    assert command("lock").is_refusal("unavailable")
    assert commit in (tmp_path / "kernels.lock").read_text()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, ["there is no", "pyproject.toml"]),
        ("[project]", ["pyproject.toml: tool.kernels.dependencies is missing"]),
        ("[tool.kernels]\ndependencies = []", ["pyproject.toml: tool.kernels.dependencies must be a table"]),
        (f"{TABLE}{REPO} = 1", ["pyproject.toml: not valid TOML", "line 2"]),
        (
            f'{TABLE}"{REPO}" = ">=0.1"',
            [f"pyproject.toml: tool.kernels.dependencies.'{REPO}'", "whole number"],
        ),
        (f"{TABLE}activation = 1", ["pyproject.toml: tool.kernels.dependencies.activation", "a repository"]),
        (f'{TABLE}"{REPO}" = 2', ["no version 2"]),
    ],
)
def test_lock_refuses_and_keeps_the_old_file(command, hub, tmp_path, content, words):
    hub.publish(REPO, answering(1))
    (tmp_path / "kernels.lock").write_text("earlier")
    if content:
        (tmp_path / "pyproject.toml").write_text(content)
    assert command("lock", tmp_path).is_refusal(*words)
    assert (tmp_path / "kernels.lock").read_text() == "earlier"
