"""benchmarks/loss_curve.py, at a size that takes seconds."""

import json
import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "loss_curve.py"


@pytest.mark.parametrize("lora", [False, True])
def test_the_curve_falls_and_follows_eagers(native_device, seen, tmp_path, monkeypatch, capsys, lora):
    pytest.importorskip("peft" if lora else "transformers")
    config = json.loads(SCRIPT.with_name("byte_llama.json").read_text("utf-8"))
    path = tmp_path / "small llama.json"
    path.write_text(json.dumps(config | {"hidden_size": 32, "intermediate_size": 48}), "utf-8")
    options = (
        f"--steps 30 --batch 2 --length 32 --learning-rate 5e-3 --precision float32 --device {native_device}"
    )
    monkeypatch.setattr("sys.argv", ["loss_curve.py", str(path), *options.split(), *["--lora"] * lora])
    script = runpy.run_path(str(SCRIPT))
    del script["CONTENDERS"]["torch.compile"]  # It would take a minute.
    script["main"]()
    rows = {words[0]: words[1:] for words in map(str.split, capsys.readouterr().out.splitlines()) if words}
    assert float(rows["30"][1]) < float(rows["1"][1]) - (0.1 if lora else 1)  # LoRA leaves the head random.
    assert float(rows["polykernel"][1]) < 1e-4
    if not lora:
        seen.assert_all_fused(30)
