"""Building kernels that have nothing to compile."""

import json
import os
from importlib import import_module

import pytest
import torch
from authoring.projects import GENERAL, PACKAGE, SOURCE_ONLY, VERIFY, contents, example, project

import polykernel
from polykernel.repos.build import build
from polykernel.repos.system import this_system
from polykernel.runtime import backends

OPERATOR = """
import torch
from ._ops import add_op_namespace_prefix, ops

torch.library.define(add_op_namespace_prefix("add"), "(Tensor x) -> Tensor")
torch.library.impl(add_op_namespace_prefix("add"), "cpu", lambda x: x + {})
"""


def test_every_backend_gets_the_same_files(command, tmp_path):
    outcome = command("build", folder := example("softcap-triton", tmp_path), "--json")
    variants = json.loads(outcome.out)["variants"]
    assert outcome.status == 0
    assert [each["variant"] for each in variants] == ["torch-cpu", "torch-cuda", "torch-rocm", "torch-xpu"]
    assert len({each["id"] for each in variants}) == 4
    files = [contents(folder / "build" / each["variant"]) for each in variants]
    kinds = [json.loads(each.pop("metadata.json"))["backend"]["type"] for each in files]
    assert kinds == ["cpu", "cuda", "rocm", "xpu"]
    assert files == [files[0]] * 4


def test_the_triton_example(device, tmp_path):
    build(folder := example("softcap-triton", tmp_path))
    kernel = polykernel.get_local_kernel(folder, device)
    x = (4 * torch.randn(700, 3, device=device)).T.requires_grad_()
    expected, found = 3 * torch.tanh(x / 3), kernel.softcap(x, 3.0)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in (found, expected)))
    if backends.forced == "triton":  # Also in the interpreter, whose tensors are on the CPU.
        launch = import_module(f"{kernel.__name__}.kernel").launch
        torch.testing.assert_close(launch(x.detach().contiguous(), 3.0), expected)


def test_kernels_loads_it(judge, hub, tmp_path):
    everything = 'kernel-depends = []\n[general.xpu]\npython-depends = ["onednn"]\n'
    manifest = f'{GENERAL}{everything}[torch-noarch]\npyext = ["json"]\ncuda_capabilities = ["9.0"]\n'
    files = {f"{PACKAGE}/__init__.py": OPERATOR.format(2), f"{PACKAGE}/données/a b.json": "{}"}
    build(project(tmp_path, manifest.replace('"cuda"]', '"cuda", "xpu", "cann"]'), files))
    hub.publish("kernels-community/mine", tmp_path)
    code = """
import torch
kernel = kernels.get_kernel("kernels-community/mine", version=1, backend="cpu")
read = lambda name: Metadata.read_from_file(f"{folder}/build/torch-{name}/metadata.json")
downloaded = verify(pathlib.Path(kernel.__file__).parents[2])
facts = read("cuda").backend.archs, read("xpu").python_depends
result = kernel.ops.add(torch.ones(1)).item(), downloaded, verify(folder), *facts
"""
    variants = ["torch-cann", "torch-cpu", "torch-cuda", "torch-npu", "torch-xpu"]
    assert judge.run(VERIFY + code, folder=tmp_path) == [3, ["torch-cpu"], variants, ["9.0"], ["onednn"]]


def test_builds_keep_their_operators_apart(tmp_path):
    kernels, ids = [], set()
    for number in (1, 2):
        built = build(project(tmp_path, files={f"{PACKAGE}/__init__.py": OPERATOR.format(number)}))
        ids.add(built.variants[0].id)
        kernels += [polykernel.get_local_kernel(tmp_path, backend) for backend in ("cpu", "cuda")]
    assert [kernel.ops.add(torch.zeros(1)).item() for kernel in kernels] == [1, 1, 2, 2]
    assert len(ids) == 2


def test_what_is_shipped(tmp_path):
    names = "_ops.py", "table.bin", "a/b.json", ".hidden.py", "__pycache__/a.py"
    files = {f"{PACKAGE}/{name}": "mine = 1" for name in names}
    files[f"{PACKAGE}/__init__.py"] = "\ufeff# é\r\nfrom my_kernel import a\r\n"
    project(tmp_path, SOURCE_ONLY + 'pyext = ["json"]', files)
    (tmp_path / PACKAGE / "a/loop").symlink_to(tmp_path / PACKAGE)
    notes = "\n".join(build(tmp_path).notes)
    shipped = contents(tmp_path / "build/torch-cpu")
    assert sorted(shipped) == ["__init__.py", "_ops.py", "a", "a/b.json", "metadata.json"]
    assert b"mine" not in shipped["_ops.py"]
    assert all(
        word in notes for word in ("_ops.py is not used", "table.bin", "__init__.py:2 imports my_kernel")
    )


def test_a_new_build_replaces_its_own_variants_and_keeps_others(command, tmp_path):
    build(project(tmp_path, files={f"{PACKAGE}/old.py": ""}))
    (tmp_path / PACKAGE / "old.py").unlink()
    (tmp_path / "build" / (compiled := str(this_system("cpu").compiled_variant()))).mkdir()
    outcome = command("build", tmp_path, "--backend", "cpu")
    assert outcome.status == 0
    assert [path.parent.name for path in tmp_path.glob("build/*/old.py")] == ["torch-cuda"]
    assert f"Kept from earlier builds: torch-cuda, {compiled}" in outcome.out
    assert f"{compiled} is from an earlier build, and loads in place of this one" in outcome.out
    assert command("build", tmp_path, "--backend", "xpu").is_refusal("general.backends", "'xpu'")


def test_outdated_variants_are_named(tmp_path):
    build(project(tmp_path))
    assert build(tmp_path, ["cpu"]).notes == []
    (note,) = build(project(tmp_path, SOURCE_ONLY.replace("version = 1", "version = 2")), ["cpu"]).notes
    assert "torch-cuda is still version 1" in note
    (note,) = build(project(tmp_path, SOURCE_ONLY.replace(', "cuda"', ""))).notes
    assert "torch-cuda is for cuda, which build.toml no longer lists" in note


def test_imports_that_will_fail_are_named(tmp_path):
    right = "import torch\nfrom . import x\nfrom .._ops import ops\nfrom ..sub.sibling import x\n"
    files = {"a.py": f"{right}import sibling\nfrom .siblings import x", "sibling.py": "", "torch.py": ""}
    notes = build(project(tmp_path, files={f"{PACKAGE}/sub/{name}": files[name] for name in files})).notes
    assert [note.partition("a.py:")[2] for note in notes] == [
        "5 imports sibling by name, which fails once loaded: use `from .`",
        "6 imports .siblings, which is not in the package",
    ]


def test_a_syntax_error_leaves_the_previous_build(command, tmp_path):
    build(project(tmp_path))
    before = contents(tmp_path / "build")
    outcome = command("build", project(tmp_path, files={f"{PACKAGE}/broken.py": "\ndef (:"}))
    assert (outcome.status, contents(tmp_path / "build")) == (1, before)
    assert "torch-ext/my_kernel/broken.py:2" in outcome.err


@pytest.mark.parametrize("step", range(4))
@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 2)])
def test_a_failure_at_any_rename_leaves_the_previous_build(
    command, monkeypatch, tmp_path, step, error, status
):
    build(project(tmp_path))
    before, rename, steps = contents(tmp_path / "build"), os.rename, iter(range(99))

    def failing(*paths):
        if next(steps) == step:
            raise error
        rename(*paths)

    monkeypatch.setattr(os, "rename", failing)
    outcome = command("build", project(tmp_path, files={f"{PACKAGE}/new.py": ""}))
    assert (outcome.status, contents(tmp_path / "build")) == (status, before)
