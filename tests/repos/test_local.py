"""Loading from a folder: layouts, metadata, digests, and builds side by side."""

import importlib
import inspect
import json
import os
import py_compile
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from polykernel import get_kernel, get_loaded_kernels, get_local_kernel
from polykernel.repos.digest import files_in
from polykernel.repos.documents import LARGEST_DOCUMENT
from polykernel.repos.errors import DigestError, RepositoryError
from polykernel.repos.metadata import read_metadata
from support.repositories import REPO, answering, build, builds, depending, package, tripwire, write, zipped

VARIANT = "build/torch-universal"


def test_any_level_of_folder_in_any_form(tmp_path, monkeypatch):
    root = write(tmp_path / "mon noyau é", builds("torch-cpu", "torch-xpu"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = [root, str(root), "mon noyau é/", "~/mon noyau é", root / "build", root / "build/torch-cpu"]
    [kernel] = {get_local_kernel(path, backend="cpu") for path in paths}
    assert kernel.answer() == "torch-cpu"
    [loaded] = [each for each in get_loaded_kernels() if each.module is kernel]
    assert (loaded.path, loaded.repo_info, loaded.metadata.name) == (paths[-1], None, "my-kernel")
    assert not list(root.rglob("__pycache__"))


@pytest.mark.parametrize("inside", ["", "old_kernel/"])
@pytest.mark.parametrize("metadata", [None, b'{"python-depends": []}', b'\xef\xbb\xbf{\r\n"version": 1}\r\n'])
def test_old_repositories(tmp_path, inside, metadata):
    files = {inside + name: text.encode() for name, text in package(str(tmp_path)).items()}
    write(tmp_path / VARIANT, files | ({"metadata.json": metadata} if metadata else {}))
    assert get_local_kernel(tmp_path).answer() == str(tmp_path)


def test_source_can_be_read_from_a_zip_as_triton_does(tmp_path):
    kernel = get_local_kernel(write(tmp_path, zipped("zip")))
    assert "return 'zip'" in inspect.getsource(kernel.answer)
    assert "import layers" in inspect.getsource(kernel)


def test_nothing_fits(tmp_path):
    write(tmp_path, builds("torch-cuda", "torch213-cpu-mips-linux", "misspelt"))
    with pytest.raises(FileNotFoundError) as caught:
        get_local_kernel(tmp_path, backend="xpu")
    assert str(caught.value).splitlines()[1:] == [
        "  misspelt: not the name of a build variant",
        "  torch-cuda: built for cuda, this system is xpu",
        "  torch213-cpu-mips-linux: built for cpu, this system is xpu",
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "there is no folder"),
        ({"README.md": b""}, "it has none"),
        ({"build.toml": b"", "torch-ext/a/__init__.py": b""}, "polykernel build"),
        (build("torch-universal", {"other.py": ""}), "no __init__.py or my_kernel/__init__.py"),
    ],
)
def test_no_kernel(tmp_path, files, message):
    with pytest.raises(FileNotFoundError, match=message):
        get_local_kernel(write(tmp_path / "kernel", files))


@pytest.mark.parametrize("changes", [{}, {"digest": None}])
def test_two_builds_with_one_id(tmp_path, changes):
    first = get_local_kernel(write(tmp_path / "a", answering(1, id="_same", **changes)))
    second = get_local_kernel(write(tmp_path / "b", answering(2, id="_same", **changes)))
    rebuilt = get_local_kernel(write(tmp_path / "a", answering(3, id="_same", **changes)))
    assert [first.answer(), second.answer(), rebuilt.answer()] == [1, 2, 3]


def with_operator(namespace, factor):
    source = f"""
import torch
library = torch.library.Library({namespace!r}, "FRAGMENT")
library.define("scale(Tensor x) -> Tensor")
library.impl("scale", lambda x: x * {factor}, "CPU")
scale = torch.ops.{namespace}.scale
"""
    return build("torch-universal", {"__init__.py": source}, id=namespace)


def test_a_second_build_cannot_take_over_the_operators_of_the_first(tmp_path):
    namespace = f"_{uuid.uuid4().hex}"
    first = get_local_kernel(write(tmp_path / "a", with_operator(namespace, 2)))
    assert get_local_kernel(write(tmp_path / "copy", with_operator(namespace, 2))) is first
    with pytest.raises(RepositoryError, match=f"{namespace}.*registered operators"):
        get_local_kernel(write(tmp_path / "b", with_operator(namespace, 3)))
    assert first.scale(torch.ones(1)) == 2


def test_operators_that_kernels_has_registered_are_not_registered_again(judge, tmp_path):
    code = """
import kernels, pathlib, polykernel
result = kernels.get_local_kernel(pathlib.Path(folder)) is polykernel.get_local_kernel(folder)
"""
    assert judge.run(code, folder=write(tmp_path, with_operator("_shared", 2)))


def test_an_id_or_name_shadows_no_module(tmp_path):
    get_local_kernel(write(tmp_path, answering(1, id="json", name="json")))
    assert sys.modules["json"] is json


def test_threads_import_once(tmp_path):
    source = f"import time; time.sleep(0.05); open({str(tmp_path / 'log')!r}, 'a').write('x'); done = True"
    write(tmp_path, build("torch-universal", {"__init__.py": source}))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: get_local_kernel(tmp_path).done, range(4)))
    assert (tmp_path / "log").read_text() == "x"


def test_a_failed_import_leaves_nothing(tmp_path, monkeypatch):
    layers = """
import os, torch
torch.library.custom_op("_failing::copy", lambda x: x + 0, mutates_args=(), schema="(Tensor x) -> Tensor")
os.environ["KERNEL_IS_READY"]
"""
    write(
        tmp_path, build("torch-universal", package(1) | {"layers.py": layers}, name="failing", id="_failing")
    )
    with pytest.raises(KeyError):
        get_local_kernel(tmp_path)
    assert not [name for name in sys.modules if name.startswith("_failing_")]
    monkeypatch.setenv("KERNEL_IS_READY", "1")
    assert get_local_kernel(tmp_path).answer() == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "__init__.py").open("a").write("#"), "'__init__.py' has changed"),
        (lambda folder: (folder / "__init__.py").rename(folder / "a.py"), "is missing, 'a.py' is not listed"),
        (lambda folder: (folder / "more").symlink_to(folder.parent), "'more' is a link to a folder"),
    ],
)
def test_digests_are_verified_before_the_import(tmp_path, damage, message):
    damage(write(tmp_path, tripwire(tmp_path / "ran")) / VARIANT)
    with pytest.raises(DigestError, match=message):
        get_local_kernel(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_bytecode_which_no_digest_covers_is_never_run(tmp_path):
    folder = write(tmp_path, answering("source")) / VARIANT
    (other := tmp_path / "other.py").write_text("def answer(): return 'bytecode'")
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    for path in (importlib.util.cache_from_source(folder / "value.py"), folder / "extra.pyc"):
        py_compile.compile(other, path, invalidation_mode=unchecked)
    kernel = get_local_kernel(tmp_path)
    assert kernel.answer() == "source"
    with pytest.raises(ImportError, match="bytecode"):
        importlib.import_module(".extra", kernel.__name__)


def test_a_changed_library_is_hashed_again(tmp_path):
    write(tmp_path, build("torch-universal", package(1) | {"big.so": bytes(2**21)}))
    get_local_kernel(tmp_path)
    status = (library := tmp_path / VARIANT / "big.so").stat()
    library.write_bytes(b"x" * 2**21)
    os.utime(library, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(DigestError, match=r"big\.so"):
        get_local_kernel(tmp_path)


def listing(*names):
    return {"digest": {"algorithm": "sha256", "files": dict.fromkeys(names, "")}}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"name": "../../outside"}, "name"),
        ({"id": "../../outside", "build_layout": "zip"}, "id"),
        ({"id": "os.path"}, "id"),
        (listing("../outside.py"), "digest.files.'../outside.py'"),
        (listing("/outside.py"), "digest.files.'/outside.py'"),
        (listing("a\\..\\..\\outside.py"), "digest.files."),
        ({"kernel_depends": [{"repo-id": "../outside", "version": 1}]}, "kernel-depends[0].repo-id"),
        ({"kernel_depends": [{"repo-id": REPO, "revision": "../../a"}]}, "kernel-depends[0].revision"),
        ({"kernel_depends": [{"repo-id": REPO}]}, "kernel-depends[0].version is missing"),
        ({"python_depends": ["os.path"]}, "python-depends[0]"),
        ({"version": True}, "version"),
        ({"backend": "cpu"}, "backend must be a table"),
        ({"digest": {"algorithm": "md5", "files": {}}}, "digest.algorithm"),
        ({"digest": {"algorithm": "sha256"}}, "digest.files is missing"),
        ({"build_layout": "tar"}, "build-layout"),
    ],
)
def test_wrong_metadata_is_refused_by_file_and_key(tmp_path, changes, key):
    write(tmp_path, tripwire(tmp_path / "ran", **changes))
    with pytest.raises(RepositoryError) as caught:
        get_local_kernel(tmp_path)
    assert str(caught.value).startswith(f"{tmp_path / VARIANT / 'metadata.json'}: {key}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a table"),
        (b'{"name": "\xe9"}', "not UTF-8"),
        (b"[" * 200_000, "nested too deeply"),
        (b'{"version": ' + b"9" * 10_000 + b"}", "not valid JSON"),
        (b"{}" + b" " * LARGEST_DOCUMENT, "limit of 4 MiB"),
    ],
    ids=range(6),
)
def test_malformed_metadata(tmp_path, content, message):
    write(tmp_path, answering(1) | {f"{VARIANT}/metadata.json": content})
    with pytest.raises(RepositoryError, match=rf"metadata\.json: .*{message}"):
        get_local_kernel(tmp_path)


KEYS = [
    "name",
    "id",
    "version",
    "backend",
    "type",
    "archs",
    "digest",
    "algorithm",
    "files",
    "kernel-depends",
    "repo-id",
    "revision",
]
VALUES = st.recursive(
    st.sampled_from([None, True, 1, -1, 0.5, "", "a", "sha256", REPO, "\0", "\ud800"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(KEYS), values, max_size=3),
    max_leaves=6,
)


@given(content=st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_metadata_is_read_or_refused(tmp_path, content):
    (tmp_path / "metadata.json").write_text(json.dumps(content))
    try:
        assert read_metadata(tmp_path).name == content.get("name")
    except RepositoryError as error:
        assert str(error).startswith(tuple(f"{tmp_path / 'metadata.json'}: {key}" for key in content))


def test_python_dependencies(tmp_path):
    assert get_local_kernel(write(tmp_path / "a", answering(1, python_depends=["torch", "huggingface-hub"])))
    with pytest.raises(ImportError, match="needs the Python package not-there"):
        get_local_kernel(write(tmp_path / "b", tripwire(tmp_path / "ran", python_depends=["not-there"])))
    assert "ran" not in files_in(tmp_path)


def test_local_kernels_stand_in_for_the_hub(tmp_path, monkeypatch, hub):
    write(tmp_path / "a: é=1", answering("a"))
    write(tmp_path / "b", depending("me/a"))
    monkeypatch.setenv("LOCAL_KERNELS", f"me/a={tmp_path / 'a: é=1'}:me/b={tmp_path / 'b'}:me/c=absent:")
    monkeypatch.setitem(sys.modules, "kernels", None)
    assert get_kernel("me/b", version=1).answer() == "needs a"
    with pytest.raises(RepositoryError, match="LOCAL_KERNELS gives 'absent' for me/c"):
        get_kernel("me/c", version=1)
    monkeypatch.setenv("LOCAL_KERNELS", str(tmp_path))
    with pytest.raises(RepositoryError, match="LOCAL_KERNELS must read"):
        get_kernel("me/b", version=1)
    assert hub.requests == []
