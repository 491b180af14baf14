"""benchmarks/diffusion.py, at a size that takes seconds."""

import json
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "diffusion.py"


@pytest.mark.slow
def test_every_contender_is_timed_and_right(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "sys.argv", ["diffusion.py", "--tiny", "--output", str(path := tmp_path / "found.json")]
    )
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager")
    )  # Inductor takes minutes.
    runpy.run_path(str(SCRIPT), run_name="__main__")
    found = json.loads(path.read_text("utf-8"))
    del found["system"]
    assert len(found) == 4
    for rows in found.values():
        assert [*rows] == ["eager", "compile", "polykernel"]
        assert all(
            row["seconds"] > 0 and 0 < row["error"] <= 2 * rows["eager"]["error"] for row in rows.values()
        )
        assert {"rope", "rms_norm"} <= {*rows["polykernel"]["kinds"]}
