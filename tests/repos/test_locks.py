"""Lock files, in both formats."""

import hashlib
import json
import runpy

import pytest

from polykernel import get_locked_kernel, load_kernel
from polykernel.repos.errors import DigestError, RepositoryError
from polykernel.repos.project import lock_project
from support.repositories import REPO, answering, build, depending, write

COMMIT = "a" * 40
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
}


def project(folder, versions, save=SAVED_AS["plain"]):
    lines = "".join(f'"{repo_id}" = {version}\n' for repo_id, version in versions.items())
    return write(folder, {"pyproject.toml": save(f"# Résumé\n[tool.kernels.dependencies]\n{lines}")})


def new_entry(commit=COMMIT, **changes):
    return {"dependency": {"repo-id": REPO, "version": 1, **changes}, "lock": {"commit": commit}}


def old_entry(commit, files):
    state = hashlib.sha256()
    for path, data in sorted(files.items()):
        state.update(
            path.split("/", 2)[2].encode() + hashlib.sha1(b"blob %d\0%b" % (len(data), data)).digest()
        )
    variant = {"hash": f"sha256-{state.hexdigest()}", "hash_type": "git_lfs_concat"}
    return {"repo_id": REPO, "sha": commit, "variants": {"torch-universal": variant}}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_lock_holds_when_the_branch_moves(hub, tmp_path, save):
    commit = hub.publish(REPO, files := answering("locked"))
    lock_project(folder := project(tmp_path / "mon projet é", {REPO: 1}, save))
    assert json.loads((folder / "kernels.lock").read_text()) == [new_entry(commit)]
    hub.publish(REPO, answering("later"))
    for entry in (new_entry(commit), old_entry(commit, files)):
        (path := folder / "kernels.lock").write_bytes(save(json.dumps([entry], indent=2)))
        assert get_locked_kernel(REPO, lockfile=str(path)).answer() == "locked"
        assert load_kernel(REPO, lockfile=path).answer() == "locked"


def test_load_kernel_downloads_nothing(hub, tmp_path):
    commit = hub.publish(REPO, answering(1))
    lock_project(project(tmp_path, {REPO: 1}))
    hub.requests.clear()
    with pytest.raises(FileNotFoundError, match="get_locked_kernel"):
        load_kernel(REPO, lockfile=tmp_path / "kernels.lock")
    assert not hub.requests
    assert get_locked_kernel(REPO, lockfile=tmp_path) is load_kernel(REPO, revision=commit)


def test_dependencies_of_every_variant_are_locked_and_the_projects_own_version_loads(hub, tmp_path):
    needs = [{"repo-id": f"{REPO}-xpu", "revision": "main"}]
    hub.publish(f"{REPO}-xpu", answering("xpu"))
    hub.publish(f"{REPO}-top", depending(REPO) | build("torch-xpu", kernel_depends=needs))
    for version in (1, 2):
        hub.publish(REPO, answering(f"v{version}"), f"v{version}")
    pins = lock_project(project(tmp_path, {f"{REPO}-top": 1, REPO: 2})).kernels
    assert [(pin.repo_id.removeprefix(REPO), pin.ref, bool(pin.needed_by)) for pin in pins] == [
        ("", "v2", False),
        ("-top", "v1", False),
        ("", "v1", True),
        ("-xpu", "main", True),
    ]
    hub.publish(REPO, answering("later"))
    assert get_locked_kernel(REPO, lockfile=tmp_path).answer() == "v2"
    assert get_locked_kernel(f"{REPO}-top", lockfile=tmp_path, backend="cpu").answer() == "needs v1"


def test_a_lock_is_no_trust(hub, tmp_path):
    hub.publish("stranger/kernel", answering(1))
    lock_project(project(tmp_path, {"stranger/kernel": 1}))
    with pytest.raises(ValueError, match="trusted publisher"):
        get_locked_kernel("stranger/kernel", lockfile=tmp_path)


def test_the_old_formats_hashes_are_verified(hub, tmp_path):
    entry = old_entry(hub.publish(REPO, answering(1)), answering(2))
    for variants, words in ((entry["variants"], "sha256-"), ({}, "no hash")):
        (tmp_path / "kernels.lock").write_text(json.dumps([{**entry, "variants": variants}]))
        with pytest.raises(DigestError, match=rf"kernels\.lock has {words}.* for torch-universal"):
            get_locked_kernel(REPO, lockfile=tmp_path)


def test_the_callers_own_lock_file_is_found(hub, tmp_path, monkeypatch):
    hub.publish(REPO, answering("locked"))
    program = f"import polykernel; kernel = polykernel.get_locked_kernel({REPO!r})".encode()
    lock_project(project(write(tmp_path, {"src/app/main.py": program}), {REPO: 1}))
    assert runpy.run_path(tmp_path / "src/app/main.py")["kernel"].answer() == "locked"
    packages = write(tmp_path / ".venv/site-packages", {"installed.py": program})
    with pytest.raises(FileNotFoundError, match=r"has no kernels\.lock"):
        runpy.run_path(packages / "installed.py", run_name="installed")
    information = {
        "METADATA": b"Name: installed\nVersion: 1\n",
        "RECORD": b"installed.py,,\ninstalled-1.dist-info/kernels.lock,,\n",
        "kernels.lock": (tmp_path / "kernels.lock").read_bytes(),
    }
    write(packages / "installed-1.dist-info", information)
    monkeypatch.syspath_prepend(packages)
    assert runpy.run_path(packages / "installed.py", run_name="installed")["kernel"].answer() == "locked"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, ": its content must be a list"),
        ([3], ": [0] must be a table"),
        ([new_entry("abc123")], ": [0].lock.commit must be a whole commit hash; got 'abc123'"),
        ([new_entry(), new_entry(version="1")], ": [1].dependency.version must be a whole number"),
        ([new_entry(), new_entry("b" * 40)], f": [1] locks {REPO}@v1 again"),
        ([{"lock": {"commit": COMMIT}}], ": [0].dependency.repo-id is missing"),
        ([{"repo_id": REPO, "sha": "../" + COMMIT[3:]}], ": [0].sha must be"),
        ([{"repo_id": REPO, "sha": COMMIT}], ": [0].variants is missing"),
        ([{"repo_id": REPO, "sha": COMMIT, "variants": {"torch-cpu": {}}}], ": [0].variants.torch-cpu.hash"),
        ([], "; list your kernels"),
    ],
)
def test_a_wrong_lock_file_is_refused_by_file_and_key(hub, tmp_path, content, message):
    (path := tmp_path / "kernels.lock").write_text(json.dumps(content))
    with pytest.raises(RepositoryError) as caught:
        get_locked_kernel(REPO, lockfile=path)
    assert f"{path}{message}" in str(caught.value)
    assert not hub.requests
