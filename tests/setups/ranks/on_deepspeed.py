"""DeepSpeed's ZeRO. At stage 3 a weight is empty but for the time of its own module's call."""

import warnings

import pytest
import torch
from setups.training import assert_near, batch, pair
from setups.watch import FUSED

import polykernel


def engine_of(model, stage):
    with warnings.catch_warnings(action="ignore"):
        deepspeed = pytest.importorskip("deepspeed")
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 2**16}
        zero |= {"allgather_bucket_size": 2**16, "stage3_prefetch_bucket_size": 2**12}
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "gradient_clipping": 0.0}
        config["zero_allow_untested_optimizer"] = True
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def three_steps(engine, mesh):
    from deepspeed.utils import safe_get_full_fp32_param

    def whole():
        return {name: safe_get_full_fp32_param(x).clone() for name, x in engine.module.named_parameters()}

    before, losses = whole(), []
    for seed in range(3):
        # With fewer tokens, a weight in ZeRO-2's flat buffer would be larger than the logits.
        inputs = batch(mesh.device_type, 10 * seed + mesh.get_local_rank(), rows=32)
        engine.backward(loss := engine(**inputs).loss)
        engine.step()
        losses.append(loss.detach())
    changes = {name: x - before[name] for name, x in whole().items()}
    return changes | {"losses": torch.stack(losses)}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("stage", "order"), [(2, "before"), (3, "before"), (3, "after")])
def test_zero(mesh, seen, stage, order, is_tied, monkeypatch):
    monkeypatch.setattr(
        torch.nn.functional, "linear", torch.nn.functional.linear
    )  # ZeRO-3 patches it for good.
    first, second = (pair(mesh.device_type, tie_word_embeddings=is_tied)[order == "after"] for _ in range(2))
    expected = three_steps(eager := engine_of(polykernel.restore(second), stage), mesh)
    ours = engine_of(first, stage)
    if order == "after":
        polykernel.kernelize(ours)
    seen.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = three_steps(ours, mesh)
    assert_near(actual, expected, 1e-3)
    report = polykernel.report(ours)
    norms = [each for each in (*report.replaced, *report.skipped) if each.kind == "rms_norm"]
    assert all(each.backend and each.calls and not each.fallbacks for each in norms), str(report)
    assert (seen[FUSED], seen["logits"], seen["cross_entropy"]) == (3, 0, 0), str(report)
    assert [str(each.message) for each in caught if "logits" in str(each.message)] == []
    results = []
    for engine in (ours, eager):  # The logits are read after the step, and one loss is made of them.
        output = engine(**batch(mesh.device_type, mesh.get_local_rank()))
        engine.backward(output.loss + output.logits.sin().mean())
        engine.step()
        engine.backward((later := engine(**batch(mesh.device_type))).loss)
        engine.step()
        results.append({"logits": later.logits.detach(), **three_steps(engine, mesh)})
    assert_near(*results, 1e-3)
