"""Small kernel repositories, written without polykernel's help."""

import base64
import hashlib
import json
import uuid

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


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
