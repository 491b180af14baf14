"""A kernelized trainer's AdamW and clipping, beside an untouched trainer's."""

import copy
import gc
import inspect
import weakref
from functools import partial, wraps
from types import SimpleNamespace

import pytest
import torch
from layers.batches import entry
from setups.trainers import ADAMW, STEPS, inner_optimizer, plain_trainer, sft_trainer, trained, transformers
from setups.training import assert_near, pair

import polykernel
from polykernel.optim import AdamW
from polykernel.runtime.collector import gc_disabled

DistributedType = pytest.importorskip("accelerate").DistributedType
pytestmark = [pytest.mark.usefixtures("fresh_accelerator"), pytest.mark.slow]
run = partial(trained, logged=("loss", "grad_norm"))


@pytest.fixture
def trainers(native_device, tmp_path):
    """Makes two alike, of which the first is then kernelized."""

    def make(build=plain_trainer, change=lambda trainer: None, **options):
        models = {"ours": polykernel.restore(pair(native_device)[0]), "eager": pair(native_device)[1]}
        made = [build(x, tmp_path / name, native_device, **ADAMW | options) for name, x in models.items()]
        for trainer in made:
            change(trainer)
        return polykernel.kernelize(made[0]), made[1]

    return make


def norm_of(optimizer):
    return torch.nn.utils.get_total_norm(
        [p.grad for group in optimizer.param_groups for p in group["params"]]
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"optim": "adamw_torch"}, {"max_grad_norm": 0.0}, {"build": sft_trainer}],
    ids=["fused", "foreach", "unclipped", "sft"],
)
def test_it_learns_and_logs_the_same(trainers, options, monkeypatch):
    ours, eager = trainers(**options)
    expected = run(eager)
    monkeypatch.setattr(polykernel.optim, "adam", None)
    monkeypatch.setattr(torch.nn.utils, "get_total_norm", None)
    assert_near(run(ours), expected)
    assert expected["grad_norm"].min() > 2 * ADAMW["max_grad_norm"]
    assert type(inner_optimizer(ours)) is AdamW
    assert (entry(ours, "optimizer").calls, entry(ours, "optimizer").fallbacks) == (STEPS, {})


@pytest.mark.parametrize("writer", [0, 1], ids=["out", "in"])
def test_a_checkpoint_resumes_in_the_other_trainer(trainers, writer):
    first, second = trainers(save_strategy="steps")[writer], trainers()[1 - writer]
    expected = run(first)
    assert_near(run(second, resume_from_checkpoint=f"{first.args.output_dir}/checkpoint-2"), expected)
    assert inner_optimizer(second).param_groups[0]["fused"]


@pytest.mark.parametrize("reader", ["on_pre_optimizer_step", "on_optimizer_step", "hook", "wrapper"])
def test_whoever_reads_the_gradients_sees_them_clipped(trainers, reader):
    (ours, eager), norms = trainers(), []

    def note(*_, **__):
        norms.append(norm_of(ours.optimizer).item())

    if reader == "hook":
        ours.create_optimizer().register_step_pre_hook(note)
    elif reader == "wrapper":
        step = ours.create_optimizer().step
        ours.optimizer.step = lambda closure: note() or step(closure)
    else:
        ours.add_callback(type("Reader", (transformers.TrainerCallback,), {reader: note}))
    assert_near(run(ours), run(eager))
    assert norms == pytest.approx([ADAMW["max_grad_norm"]] * STEPS, rel=1e-3)
    ((reason, count),) = entry(ours, "optimizer").fallbacks.items()
    assert "may read the gradients" in reason and count == STEPS


def test_a_gradient_outside_the_optimizer_still_counts(trainers):
    both = trainers()
    for trainer in both:
        trainer.model.lm_head.requires_grad_(False)
        trainer.create_optimizer()
        trainer.model.lm_head.requires_grad_(True)
    found = [run(trainer) for trainer in both]
    assert_near(*({name: x for name, x in each.items() if "lm_head" not in name} for each in found))
    assert "not the optimizer's" in str(entry(both[0], "optimizer").fallbacks)


def give_an_optimizer(trainer):
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())


def give_a_class(trainer):
    trainer.optimizer_cls_and_kwargs = torch.optim.AdamW, {}


def override(trainer):
    create = trainer.create_optimizer
    trainer.create_optimizer = lambda: create()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"change": give_an_optimizer}, "was given"),
        ({"change": give_a_class}, "was given"),
        ({"change": override}, "create_optimizer of its own"),
        ({"change": lambda trainer: setattr(trainer.accelerator, "scaler", object())}, "GradScaler"),
        ({"optim": "sgd"}, "sgd is not torch's AdamW"),
    ],
)
def test_any_other_optimizer_stays(trainers, options, reason):
    ours, _ = trainers(**options)
    assert not isinstance(ours.create_optimizer(), AdamW)
    assert reason in entry(ours, "optimizer").reason and not entry(ours, "optimizer").backend


@pytest.mark.parametrize(("kind", "reason"), [("DEEPSPEED", "DEEPSPEED"), ("FSDP", "FSDP1"), ("XLA", "XLA")])
def test_an_engine_keeps_its_optimizer(trainers, kind, reason):
    ours, _ = trainers()
    ours.accelerator.state.distributed_type = DistributedType[kind]
    ours.accelerator.state.fsdp_plugin = SimpleNamespace(fsdp_version=1)
    assert type(ours.create_optimizer()) is torch.optim.AdamW and reason in entry(ours, "optimizer").reason


def test_clipping_twice_is_not_silent(trainers):
    def give_ours(trainer):
        trainer.optimizer_cls_and_kwargs = AdamW, {"max_grad_norm": 1.0}

    with pytest.warns(UserWarning, match="both the optimizer and the trainer clip"):
        trainers(change=give_ours)


def test_restore_and_kernelize_in_the_middle_of_a_run(trainers):
    (ours, eager), classes = trainers(), []

    class Switch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            classes.append(type(inner_optimizer(ours)))
            (polykernel.restore if state.global_step % 3 == 1 else polykernel.kernelize)(ours)

    ours.add_callback(Switch)
    assert_near(run(ours), run(eager))
    assert classes == [AdamW, torch.optim.AdamW, AdamW, AdamW]
    assert type(inner_optimizer(ours)) is torch.optim.AdamW and vars(ours).keys() == vars(eager).keys()


@pytest.mark.parametrize("make", [copy.copy, copy.deepcopy])
def test_a_copy_trains_by_itself(trainers, make):
    ours, eager = trainers()
    other = make(ours)
    assert vars(other).keys() == vars(eager).keys()
    assert_near(run(other), run(eager))
    assert ours.optimizer is None and not entry(ours, "trainer").calls


@pytest.mark.parametrize("name", ["compute_loss", "create_optimizer"])
def test_a_stand_in_is_like_the_bound_method(trainers, name):
    ours, eager = trainers()
    method, original = getattr(ours, name), getattr(eager, name)
    assert inspect.signature(method) == inspect.signature(original)
    assert inspect.signature(wraps(method)(lambda: None)) == inspect.signature(original)
    assert (method.__self__, method.__name__, method.__doc__) == (ours, name, original.__doc__)
    setattr(ours, name, partial(method))
    other = copy.deepcopy(ours)
    assert getattr(other, name).func.__self__ is other


def test_a_stand_in_that_outlives_its_trainer_says_so(trainers):
    method = trainers()[0].create_optimizer
    gc.collect()
    with pytest.raises(ReferenceError, match="keep a reference"):
        method()


def test_a_later_patch_of_the_loss_is_followed(trainers, monkeypatch):
    ours, eager = trainers()
    original = type(ours).compute_loss
    monkeypatch.setattr(type(ours), "compute_loss", lambda *args, **kwargs: 2 * original(*args, **kwargs))
    assert_near(run(ours), run(eager))


def test_a_change_of_the_smoothing_outlasts_restore(trainers):
    ours, _ = trainers(label_smoothing_factor=0.1)
    ours.label_smoother.epsilon = 0.3
    assert ours.label_smoother.epsilon == polykernel.restore(ours).label_smoother.epsilon == 0.3


@pytest.mark.parametrize("options", [{}, {"torch_compile_backend": "eager"}], ids=["plain", "compiled"])
def test_the_weights_and_the_state_go_with_the_trainer(trainers, options):
    ours, _ = trainers(**options)
    ours.train()
    gc.collect()
    held = [weakref.ref(each) for each in (ours, inner_optimizer(ours), *ours.model.parameters())]
    with gc_disabled():
        del ours
        assert not any(each() is not None for each in held)


@pytest.mark.parametrize("patched", ["accelerator", "trainer", "class"])
def test_clipping_that_is_patched_after_kernelize_is_used(trainers, patched, monkeypatch):
    def patch(owner, name):
        theirs = getattr(owner, name)

        @wraps(theirs)
        def clip(*args, **kwargs):
            norm = theirs(*args, **kwargs)
            norms.append(norm_of(ours.optimizer).item())
            return norm

        monkeypatch.setattr(owner, name, clip)

    (ours, _), norms = trainers(), []
    owner = {"accelerator": ours.accelerator, "trainer": ours, "class": type(ours)}
    patch(owner[patched], "clip_grad_norm_" if patched == "accelerator" else "_clip_grad_norm")
    ours.train()
    assert norms == pytest.approx([ADAMW["max_grad_norm"]] * STEPS, rel=1e-3)


def test_a_patch_of_torchs_step_is_not_bypassed(trainers, monkeypatch):
    (ours, _), step = trainers(), torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", wraps(step)(lambda self, closure=None: step(self, closure))
    )
    assert type(ours.create_optimizer()) is torch.optim.AdamW and "wrapped" in entry(ours, "optimizer").reason


@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_restore_gives_torchs_back_to_a_scheduler_that_was_made_early(trainers, monkeypatch):
    ours, eager = trainers()
    for trainer in (ours, eager):
        trainer.create_optimizer_and_scheduler(STEPS)
    assert type(ours.optimizer) is AdamW
    polykernel.restore(ours)
    assert (
        type(ours.optimizer) is torch.optim.AdamW
        and vars(ours.optimizer).keys() == vars(eager.optimizer).keys()
    )
    monkeypatch.setattr(AdamW, "_step_groups", None)
    assert_near(run(ours), run(eager))
