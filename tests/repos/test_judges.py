"""Hugging Face's `kernels` and polykernel, on the same repositories."""

import polykernel
from support.repositories import builds, write


def test_both_load_a_folder(judge, hub, tmp_path):
    write(tmp_path, builds("torch-cpu", "torch-xpu", "torch-universal"))
    hub.publish("kernels-community/mine", tmp_path)
    code = """
import kernels, pathlib
result = [
    kernels.__version__,
    kernels.get_kernel("kernels-community/mine", version=1, backend="cpu").answer(),
    kernels.get_local_kernel(pathlib.Path(folder), backend="cpu").answer(),
]
"""
    version, *answers = judge.run(code, folder=tmp_path)
    assert version.startswith("0.16.") == (judge.name == "0.16")
    assert answers == [polykernel.get_local_kernel(tmp_path, "cpu").answer()] * 2 == ["torch-cpu"] * 2
