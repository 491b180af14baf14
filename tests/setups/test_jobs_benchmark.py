"""benchmarks/jobs.py on tiny models, with a stand-in for Unsloth, which needs a GPU."""

import json
import runpy
from pathlib import Path

import pytest

import polykernel

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "jobs.py"
STAND_IN = """
import sys
assert "transformers" not in sys.modules
import peft, torch, transformers

class FastLanguageModel:
    def from_pretrained(folder, max_seq_length, dtype, load_in_4bit):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer

    def get_peft_model(model, **options):
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    monkeypatch.syspath_prepend(SCRIPT.parent)

    def run(options, unsloth):
        output = tmp_path / "results.json"
        (tmp_path / "unsloth.py").write_text(unsloth, "utf-8")
        fixed = [str(output), "--tiny", "--steps", "1", "--unsloth-path", str(tmp_path)]
        monkeypatch.setattr("sys.argv", ["jobs.py", *fixed, *options.split()])
        runpy.run_path(str(SCRIPT))["main"]()
        return {name: job["results"] for name, job in json.loads(output.read_bytes())["jobs"].items()}

    return run


@pytest.mark.slow
def test_all_contenders_take_the_same_step(run):
    jobs = run("--jobs lora qlora small-qwen --contenders eager polykernel unsloth", STAND_IN)
    # The stand-in ignores load_in_4bit, as Unsloth does without a working bitsandbytes.
    assert "failure" in jobs["qlora"].pop("unsloth")
    assert [len(results) for results in jobs.values()] == [3, 2, 2]
    for results in jobs.values():
        for result in results.values():
            assert result["loss"] == pytest.approx(results["eager"]["loss"], rel=1e-3)
            assert result["gradient_norm"] == pytest.approx(results["eager"]["gradient_norm"], rel=1e-2)


@pytest.mark.slow
def test_the_plot_has_each_job_beside_its_fastest_peer(run, tmp_path, monkeypatch):
    names = "full padded packed lora qlora decoding mixed full-8b"
    jobs = run(f"--jobs {names} --contenders eager polykernel", "")
    assert "gradient_norm" not in jobs["full-8b"]["polykernel"]
    assert len({jobs[name]["eager"]["loss"] for name in ("full", "padded", "packed", "mixed")}) == 4
    for ours, eager in ((each["polykernel"], each["eager"]) for each in jobs.values()):
        for key in eager.keys() & {"loss", "gradient_norm"}:
            assert ours[key] == pytest.approx(eager[key], rel=1e-2)
    found = json.loads((path := tmp_path / "results.json").read_bytes())
    times = {"polykernel": 2, "eager": 9, "unsloth": 5, "offload": 1}
    timed = {name: {"ms": ms, "peak_gib": 1} for name, ms in times.items()}
    found["jobs"]["lora"]["results"] = {**timed, "compile": {"failure": "out of memory"}}
    path.write_text(json.dumps(found), "utf-8-sig")
    monkeypatch.setattr("sys.argv", ["plot_jobs.py", str(path), str(tmp_path / "speed.svg")])
    runpy.run_path(str(SCRIPT.with_name("plot_jobs.py")))["main"]()
    drawn = (tmp_path / "speed.svg").read_text("utf-8")
    assert "polykernel 2.50x: 2 ms" in drawn and "Unsloth: 5 ms" in drawn and drawn.count("eager: ") == 5


def test_a_failure_stops_no_other_contender_or_job(run, monkeypatch):
    monkeypatch.setattr(polykernel, "kernelize", lambda model: 1 / 0)
    jobs = run("--jobs lora-short qlora --contenders eager polykernel unsloth", "raise SystemExit(3)")
    assert len(jobs) == 2
    for results in jobs.values():
        assert results["eager"]["ms"] > 0
        assert "ZeroDivisionError" in results["polykernel"]["failure"]
        assert "status 3" in results["unsloth"]["failure"]
