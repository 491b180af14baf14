"""`kernelize(trainer)` under TRL, against the untouched trainer."""

import json
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layers.batches import entry
from setups.of_trl import HAS_CHUNKED_HEAD, STEPS, TRAINERS, classes_of, run, saved, trainer_of, trl
from setups.trainers import ROOT
from setups.training import assert_near

import polykernel
from polykernel.layers.trainers import chunked_head
from support.graphs import decoding_on

pytestmark = pytest.mark.usefixtures("fresh_accelerator")
with_chunked_head = pytest.mark.skipif(not HAS_CHUNKED_HEAD, reason="this release has no fused_lm_head")
OLDER = Path(sys.prefix, "judges", "trl")


def assert_same_run(ours, theirs, noise=()):
    (changed, logged), (expected_changes, expected) = run(ours), run(theirs)
    assert_near(changed, expected_changes, 2e-3)
    assert len(expected) > 4
    logged |= {name: expected[name] for name in noise}
    torch.testing.assert_close(logged, expected, rtol=1e-3, atol=1e-5, equal_nan=True)


def entries(trainer, kind):
    found = polykernel.report(trainer)
    return {
        each.path.partition(".")[0]: each for each in (*found.skipped, *found.replaced) if each.kind == kind
    }


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", TRAINERS)
def test_a_run_agrees(native_device, seen, tmp_path, name, lora):
    ours, theirs = (trainer_of(name, tmp_path, native_device, lora=lora) for _ in range(2))
    assert polykernel.kernelize(ours) is ours
    assert_same_run(ours, theirs)
    assert all(each.calls for each in entries(ours, "rms_norm").values())
    others = {"GKD": 1, "Distillation": 1, "SFT": 0}.get(name, not lora)
    assert len(entries(ours, "rms_norm")) == 1 + others
    if not HAS_CHUNKED_HEAD and name != "GKD":
        assert "only the layers" in entry(ours, "trainer").reason
        return
    assert entry(ours, "trainer").calls >= STEPS and not entry(ours, "trainer").fallbacks
    assert all(each.backend and each.calls for each in entries(ours, "loss").values()), polykernel.report(
        ours
    )
    assert all(each.calls for each in entries(ours, "padding").values()), polykernel.report(ours)
    assert seen["logits"] == 0


@with_chunked_head
@pytest.mark.parametrize("name", ["SFT", "DPO"])
@pytest.mark.slow
def test_padded_batches_run_as_graphs(graph_device, tmp_path, name):
    """An untrained policy gets no filler, so that it rounds as its reference does."""
    options = {"lora": True, "gradient_accumulation_steps": 4, "bf16": graph_device.type != "cpu"}
    ours, theirs = (trainer_of(name, tmp_path, graph_device, **options) for _ in range(2))
    if options["bf16"]:
        assert_near(run(polykernel.kernelize(ours))[0], run(theirs)[0], 0.1)
    else:
        assert_same_run(polykernel.kernelize(ours), theirs)
    assert entry(ours, "cuda_graph").calls == {"SFT": 5, "DPO": 3}[name], entry(ours, "cuda_graph")


OPTIONS = {
    "packing": ("SFT", {"packing": True, "max_length": 24}),
    "wrapped packing": ("SFT", {"packing": True, "packing_strategy": "wrapped", "max_length": 12}),
    "dft": ("SFT", {"loss_type": "dft"}),
    "smoothing": ("SFT", {"label_smoothing_factor": 0.1, "loss_type": "nll"}),
    "offloading": ("SFT", {"activation_offloading": True}),
    "wpo": ("DPO", {"use_weighting": True, "loss_type": ["sigmoid", "sft"]}),
    "precomputed": ("DPO", {"precompute_ref_log_probs": True}),
    "two iterations": ("GRPO", {"num_iterations": 2, "top_entropy_quantile": 0.5}),
    "forward KL": ("GKD", {"beta": 0.0}),
    "reverse KL": ("Distillation", {"beta": 1.0}),
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.slow
def test_options(native_device, seen, tmp_path, option):
    name, options = OPTIONS[option]
    if option == "offloading" and native_device.type == "cpu":
        pytest.skip("TRL offloads only from an accelerator")
    if option in ("wpo", "precomputed") and not HAS_CHUNKED_HEAD:
        pytest.skip("the older release fails on this by itself")
    ours, theirs = (trainer_of(name, tmp_path, native_device, **options) for _ in range(2))
    # Against precomputed numbers, the first step's rewards are rounding errors, and this counts their signs.
    assert_same_run(polykernel.kernelize(ours), theirs, ["rewards/accuracies"] * (option == "precomputed"))
    if HAS_CHUNKED_HEAD:
        assert entries(ours, "loss")["model"].calls >= STEPS and seen["logits"] == 0, polykernel.report(ours)


@with_chunked_head
@pytest.mark.parametrize("family", ["gemma2", "granite", "mixtral"])
def test_caps_scales_and_router_losses(native_device, tmp_path, family):
    options = {"granite": {"logits_scaling": 3.0}, "gemma2": {"final_logit_softcapping": 2.0}}.get(family, {})
    models = (saved(tmp_path, family=family, **options) for _ in range(2))
    ours, theirs = (trainer_of("DPO", tmp_path, native_device, model=model) for model in models)
    assert_same_run(polykernel.kernelize(ours), theirs)
    assert entries(ours, "loss")["model"].calls >= STEPS
    drops = {path: bool(each.calls) for path, each in entries(ours, "padding").items()}
    assert drops == dict.fromkeys(("model", "ref_model"), family != "mixtral")


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_untrained_dpo_in_bf16_starts_at_ln_2(native_device, tmp_path, lora):
    trainer = trainer_of("DPO", tmp_path, native_device, lora=lora, bf16=True, learning_rate=0.0)
    logged = run(polykernel.kernelize(trainer))[1]
    assert logged["loss"].tolist() == pytest.approx([math.log(2)] * STEPS, abs=1e-4)
    for name in ("rewards/margins", "rewards/accuracies", "eval_rewards/margins"):
        assert not logged[name].any(), name


@with_chunked_head
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_model_that_was_kernelized_first(native_device, tmp_path, lora):
    model = polykernel.kernelize(saved(tmp_path).to(native_device))
    ours, theirs = (
        trainer_of("SFT", tmp_path, native_device, lora=lora, model=each) for each in (model, None)
    )
    assert_same_run(ours, theirs)
    assert entry(model, "loss").calls == entry(model, "padding").calls == 2 * STEPS + 1


@with_chunked_head
def test_a_subclass_with_its_own_loss_keeps_its_way(native_device, tmp_path, monkeypatch):
    def adapt(cls):
        class Own(cls):
            def compute_loss(self, model, inputs, *args, **kwargs):
                logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
                return super().compute_loss(model, inputs, *args, **kwargs) + logits.square().mean()

        return Own

    ours, theirs = (trainer_of("SFT", tmp_path, native_device, adapt=adapt) for _ in range(2))
    polykernel.kernelize(ours)
    monkeypatch.delattr(chunked_head, "linear_scores")
    assert_same_run(ours, theirs)
    assert "compute_loss of its own" in entry(ours, "trainer").reason and entry(ours, "rms_norm").calls


@with_chunked_head
def test_a_release_that_computes_something_else_keeps_its_way(native_device, tmp_path, monkeypatch):
    known = trl.trainer.utils._ChunkedLogProbFunction

    class Doubled(known):
        @classmethod
        def apply(cls, *args):
            log_probs, entropy, *rest = known.apply(*args)
            return log_probs, 2 * entropy, *rest

    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Doubled)
    ours, theirs = (trainer_of("SFT", tmp_path, native_device) for _ in range(2))
    assert_same_run(polykernel.kernelize(ours), theirs)
    assert "other numbers" in entry(ours, "trainer").reason


@with_chunked_head
def test_a_hook_sees_the_pads(native_device, tmp_path):
    states = []
    for trainer in (
        polykernel.kernelize(trainer_of("SFT", tmp_path, native_device)),
        trainer_of("SFT", tmp_path, native_device),
    ):
        hook = trainer.model.model.register_forward_hook(
            lambda *args: states.append(args[2].last_hidden_state)
        )
        trainer.evaluate()
        hook.remove()
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


@with_chunked_head
def test_a_compiling_trainer_treats_its_models_alike_and_generates_eagerly(native_device, tmp_path):
    torch._dynamo.reset()
    counts, options = torch._dynamo.utils.counters["stats"], {"torch_compile_backend": "eager"}
    trainer = trainer_of("DPO", tmp_path, native_device, torch_compile=True, **options)
    whole, start = trainer.ref_model, counts["unique_graphs"]
    polykernel.kernelize(trainer).evaluate()
    losses = entries(trainer, "loss")
    assert [*losses] == ["model", "ref_model"]
    assert all(each.calls and not each.fallbacks for each in losses.values())
    assert (graphs := counts["unique_graphs"]) > start
    trainer.model.generate(torch.ones(1, 3, dtype=torch.long, device=native_device), max_new_tokens=3)
    assert counts["unique_graphs"] == graphs
    assert polykernel.restore(trainer).ref_model is whole


@pytest.mark.parametrize("name", ["DPO", "GKD", "Distillation"])
def test_restore_leaves_nothing_and_no_library_changes(native_device, seen, tmp_path, name):
    def libraries():
        homes = [
            each for key, each in sys.modules.items() if key.startswith(("trl.", "transformers.trainer"))
        ]
        return [[*map(id, vars(each).values())] for each in (*homes, *classes_of(name)[0].__mro__)]

    ours, theirs = (trainer_of(name, tmp_path, native_device, bf16=True) for _ in range(2))
    names, before = {*vars(ours)}, libraries()
    polykernel.kernelize(polykernel.kernelize(ours))
    assert libraries() == before
    assert polykernel.restore(ours) is ours and {*vars(ours)} == names
    assert polykernel.report(ours).replaced == []
    seen.clear()
    torch.testing.assert_close(
        run(ours), run(theirs), rtol=0, atol=0 if native_device.type == "cpu" else 0.02, equal_nan=True
    )
    assert not seen


@pytest.mark.slow
def test_a_release_from_six_months_before(native_device):
    if not OLDER.exists():
        assert not os.environ.get("POLYKERNEL_REQUIRE_JUDGES"), "run make judges"
        pytest.skip("needs make judges")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(OLDER), environment.get("PYTHONPATH"))))
    chosen = f"not six_months and {'cpp' if native_device.type == 'cpu' else native_device.type}"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and " skipped" in done.stdout, done.stdout[-4000:]


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_the_example(native_device, tmp_path, monkeypatch, capsys, method):
    model = saved(tmp_path).name_or_path
    options = ["--model", model, "--output", str(tmp_path / "tuned"), "--steps", "1"]
    monkeypatch.setattr(
        "sys.argv", ["with_trl.py", method, *options, *["--cpu"] * (native_device.type == "cpu")]
    )
    runpy.run_path(str(ROOT / "examples" / "with_trl.py"))["main"]()
    assert ("its loss runs on ours" in capsys.readouterr().out) == HAS_CHUNKED_HEAD
    assert (tmp_path / "tuned" / "adapter_model.safetensors").exists()


@with_chunked_head
@pytest.mark.slow
def test_the_benchmark(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    options = "--tiny --steps 1 --contenders polykernel trl --jobs sft"
    monkeypatch.setattr(
        "sys.argv", ["finetuning.py", str(output := tmp_path / "results.json"), *options.split()]
    )
    runpy.run_path(str(ROOT / "benchmarks" / "finetuning.py"))["main"]()
    ours, stock = json.loads(output.read_bytes())["sft"].values()
    assert ours["loss"] == pytest.approx(stock["loss"], rel=1e-3) and ours["tokens_per_second"] > 0


@with_chunked_head
@pytest.mark.slow
def test_grpos_rollouts_are_traced_once(native_device, tmp_path):
    """TRL turns checkpointing off and on round each, which leaves new hooks on the embedding."""
    options = {"max_completion_length": 20, "max_steps": 3, "generation_kwargs": {"min_new_tokens": 20}}
    ours, theirs = (trainer_of("GRPO", tmp_path, native_device, lora=True, **options) for _ in range(2))
    with decoding_on(native_device):
        assert_same_run(polykernel.kernelize(ours), theirs)
    assert entry(ours, "decoding").calls >= 3 and not entry(ours, "decoding").fallbacks
    assert (
        len(ours.model.base_model.model._polykernel.resources["decoding"].versions) <= 2
    )  # And evaluation's.


@pytest.mark.slow
def test_the_decoding_benchmark(native_device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    options = "--tiny --jobs 1b-batch --contenders polykernel"
    monkeypatch.setattr(
        "sys.argv", ["decoding.py", str(output := tmp_path / "results.json"), *options.split()]
    )
    with decoding_on(native_device):
        (script := runpy.run_path(str(ROOT / "benchmarks" / "decoding.py")))["main"]()
    assert json.loads(output.read_bytes())["1b-batch"]["polykernel"]["replayed"] == 1 + script["REPEATS"]
