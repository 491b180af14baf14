"""CI's choice of what to run."""

import re
import subprocess

import pytest

from affected import INTEL_RUNS, OPS, ROOT, SUITES, affected, changed_paths, family_of, find_base
from polykernel.ops.catalogue import CATALOGUE
from support.selection import is_needed

FAMILIES = set(map(family_of, CATALOGUE.values()))


def git(folder, *arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def commit(folder, name):
    (folder / name).write_text(name)
    git(folder, "add", ".")
    git(folder, "commit", "-qm", name)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.delenv("CI_BASE", raising=False)
    git(tmp_path, "init", "-q", "origin")
    for name in "abc":
        commit(tmp_path / "origin", name)
    git(tmp_path, "clone", "-q", "origin", "clone")
    return tmp_path / "clone"


def test_a_clone_made_after_a_push_has_no_base(clone):
    (clone / "stray.md").touch()
    assert find_base(clone) is find_base(clone.with_name("origin")) is find_base(clone.parent) is None


def test_the_change_is_every_commit_since_the_fork_and_the_working_tree(clone):
    fork = git(clone, "rev-parse", "HEAD")
    commit(clone, "é 1"), git(clone, "mv", "a", "moved"), commit(clone, "2")
    (clone / "b").write_text("edited"), (clone / "new").touch()
    assert find_base(clone) == fork
    assert set(changed_paths(fork, clone)) == {"é 1", "a", "moved", "2", "b", "new"}


@pytest.mark.parametrize(("name", "changed"), [("HEAD~2", ["b", "c"]), ("0" * 40, None), ("--all", None)])
def test_a_named_base_counts_if_the_clone_has_it(clone, monkeypatch, name, changed):
    monkeypatch.setenv("CI_BASE", name)
    base = find_base(clone)
    assert (base and changed_paths(base, clone)) == changed


@pytest.mark.parametrize(
    "path",
    [
        *("pyproject.toml", "Makefile", ".ci/run", "tools/affected.py", "tests/conftest.py", "anything/new"),
        *("tests/support/calls.py", "tests/cli/conftest.py", "src/polykernel/hardware/chips.py"),
        *(f"{OPS}/catalogue.py", f"{OPS}/removed/samples.py", "rope/triton.py"),
    ],
)
def test_a_shared_or_unknown_file_runs_everything(path):
    assert affected([path]) == SUITES | FAMILIES


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["docs/cli.md", "README.md", "tests/ops/test_norm.py"], set()),
        ([f"{OPS}/clamped/triton.py"], {"clamped"}),
        ([f"{OPS}/clamped/kernels.cpp"], {"clamped", "neon"}),
        ([f"{OPS}/clamped/reference.py", "docs/models.md"], {"clamped", "neon", "core"}),
        ([f"{OPS}/clamped/kernels.sycl"], {"clamped", "intel"}),
        ([f"{OPS}/rope/triton.py"], {"rope", "normed_rope", "projection", "decode_attention"}),
        (["examples/kernels/softcap-sycl/build.toml", "tests/cpu/replay.cpp"], {"intel", "kernels", "neon"}),
    ],
)
def test_a_change_runs_what_it_can_break(paths, expected):
    assert affected(paths) == expected


def test_dependents_are_followed_through_imports_and_includes(tmp_path):
    sources = {
        "activation/a.h": '#include "ops/first/kernels.h"',
        "first/a.py": "from .. import _op\n",
        "second/a.py": "from ..activation.reference import silu",
        "third/a.py": "from .. import silu\n",
        "apart/a.py": "from ..first_of_all import x\nfrom .. import apart\n",
    }
    for name, text in sources.items():
        (path := tmp_path / OPS / name).parent.mkdir(parents=True)
        path.write_text(text), path.with_name("samples.py").touch()
    found = affected([f"{OPS}/first/triton.py"], tmp_path)
    assert found == {"first", "activation", "second", "third", "intel"}
    assert affected([f"{OPS}/apart/triton.py"], tmp_path) == {"apart", "third"}


def test_the_rules_know_all_that_the_intel_suite_uses():
    text = "".join(path.read_text() for path in ROOT.glob("tests/intel/**/*.py"))
    (shared,) = re.findall(r"SHARED = .* in \((.*)\)", text)
    assert {*re.findall(r"\w+", shared), *re.findall(r"ops/test_(\w+)", text)} == set(INTEL_RUNS)
    names = set(re.findall(r'(?:ops\.|CATALOGUE\[")(\w+)', text))
    used = {family_of(CATALOGUE[name]) for name in names & set(CATALOGUE)} | names & FAMILIES
    used |= {path.parent.name for path in (ROOT / OPS).glob("*/*.sycl")}
    assert used and all("intel" in affected([f"{OPS}/{family}/__init__.py"]) for family in used)


def test_which_tests_are_left_out():
    generic, changed = "tests/ops/test_accuracy.py", [f"{OPS}/rope/triton.py"]
    rope, silu = ({"entry": CATALOGUE[name]} for name in ("rope", "silu"))

    def runs(path, parameters, *more):
        return is_needed(path, parameters, [*changed, *more], affected([*changed, *more]))

    assert runs(generic, rope) and runs(generic, {}) and runs("tests/authoring/test_export.py", {})
    assert runs("tests/cpu/test_rope.py", {"instruction_set": "avx2"})
    for path, parameters, trigger in [
        (generic, silu, generic),
        (generic, silu, "src/polykernel/layers/kernelize.py"),
        ("tests/cpu/test_rope.py", {"instruction_set": "neon"}, f"{OPS}/rope/cpu.py"),
        ("tests/repos/test_hub.py", {}, "src/polykernel/repos/hub.py"),
        ("tests/ops/test_moe.py::test_any", {}, f"{OPS}/mx/triton.py"),
        ("tests/cpu/test_mx.py::test_any", {}, "tests/cpu/checks.py"),
        ("tests/layers/test_logits.py::test_any", {}, "src/polykernel/layers/calls.py"),
        ("tests/recognize/test_rotary.py::test_any", {}, f"{OPS}/rope/reference.py"),
    ]:
        assert (runs(path, parameters), runs(path, parameters, trigger)) == (False, True)
