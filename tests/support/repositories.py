"""Small kernel repositories, written without polykernel's help."""

import base64
import hashlib
import io
import json
import uuid
import zipfile

REPO = "kernels-community/my-kernel"

LAYERS = """\
import torch
from torch import nn
from . import answer

class Answer(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return answer()
"""


def package(answer):
    """A kernel whose `answer()`, and whose layer `Answer`, give that value."""
    return {
        "__init__.py": "from .value import answer\nfrom . import layers\n",
        "value.py": f"def answer():\n    return {answer!r}\n",
        "layers.py": LAYERS,
    }


def build(variant, files=None, **changes):
    """The files of one variant by their path in a repository. `changes` go into its metadata."""
    files = package(variant) if files is None else files
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    hashes = {name: base64.b64encode(hashlib.sha256(data).digest()).decode() for name, data in files.items()}
    metadata = {
        "name": "my-kernel",
        "id": f"_my_kernel_{uuid.uuid4().hex}",
        "version": 1,
        "license": "MIT",
        "python-depends": [],
        "backend": {"type": "cpu"},
        "digest": {"algorithm": "sha256", "files": hashes},
        **{key.replace("_", "-"): value for key, value in changes.items()},
    }
    files["metadata.json"] = json.dumps(metadata).encode()
    return {f"build/{variant}/{name}": data for name, data in files.items()}


def builds(*variants):
    """A repository in which each variant answers with its own name."""
    return {path: data for variant in variants for path, data in build(variant).items()}


def answering(answer, **changes):
    return build("torch-universal", package(answer), **changes)


def depending(*repo_ids):
    """A kernel that answers with its dependencies' answers."""
    files = package(None)
    files["value.py"] = f"""\
from kernels import get_kernel_dep
needed = [get_kernel_dep(repo_id) for repo_id in {repo_ids}]
def answer():
    return "needs " + " and ".join(kernel.answer() for kernel in needed)
"""
    needs = [{"repo-id": repo_id, "version": 1} for repo_id in repo_ids]
    return build("torch-universal", files, kernel_depends=needs)


def zipped(answer):
    name, content = f"_zipped_{uuid.uuid4().hex}", io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in package(answer).items():
            archive.writestr(path, text)
    return build("torch-universal", {f"{name}.zip": content.getvalue()}, id=name, build_layout="zip")


def tripwire(path, **changes):
    """A kernel that creates a file when it is imported."""
    return build("torch-universal", {"__init__.py": f"open({str(path)!r}, 'w').close()\n"}, **changes)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
