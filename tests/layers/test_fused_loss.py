"""The head and its loss, fused in a causal language model."""

import copy
import gc
import io
import sys
import weakref
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from layers.models import assert_agree, assert_same_gradients, batch, causal_lm, gradients, twins
from torch import nn
from torch.nn import functional

import polykernel
from polykernel.layers.logits import call_linear

FUSED = "linear_cross_entropy"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"tie_word_embeddings": False}),
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("phi", {}),  # Its head has a bias.
        ("gpt2", {}),
    ],
    ids=str,
)
def test_a_training_step_never_computes_the_logits(native_device, calls, computed, name, options):
    models = twins(causal_lm(name, layers=1, **options).eval(), native_device)
    assert_same_gradients(models, lambda model: model(**batch(native_device)).loss)
    assert (calls[FUSED], computed) == (1, [])
    assert [entry.path for entry in polykernel.report(models[0]).replaced if entry.kind == "loss"] == [""]
    assert_agree(*models)


def test_a_setting_changed_after_kernelize_counts(calls):
    models = twins(causal_lm("gemma2", layers=1))
    for cap in (0.5, None):
        for model in models:
            model.config.final_logit_softcapping = cap
        assert_same_gradients(models, lambda model: model(**batch()).loss)
    assert calls[FUSED] == 2


def test_shift_labels_and_logits_to_keep(native_device, calls):
    models, inputs = twins(causal_lm("llama", layers=1), native_device), batch(native_device)
    shifted = {"shift_labels": inputs["labels"].flip(1)[:, :3].contiguous(), "logits_to_keep": 3}
    assert_same_gradients(models, lambda model: model(**inputs, **shifted).loss)
    assert calls[FUSED] == 1


@pytest.mark.parametrize("as_tensor", [False, True])
def test_micro_batches_add_up_to_one_batch(native_device, as_tensor):
    (model, untouched), inputs = twins(causal_lm("llama", layers=1), native_device), batch(native_device)
    count = (inputs["labels"][:, 1:] != -100).sum()
    halves = [{name: value[row : row + 1] for name, value in inputs.items()} for row in (0, 1)]
    loss = sum(model(**half, num_items_in_batch=count if as_tensor else int(count)).loss for half in halves)
    expected = gradients(untouched, untouched(**inputs).loss)
    torch.testing.assert_close(gradients(model, loss), expected, rtol=1e-3, atol=2e-5)


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def changed_in_place(logits):
    row = logits[0]
    logits[..., 5] = -1.0
    logits /= 2
    return row


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


DIFFERENTIABLE_READS = {
    "softmax": lambda logits: logits.softmax(-1),
    "last token": lambda logits: logits[:, -1],
    "float": lambda logits: logits.float(),
    "second argument": lambda logits: torch.cat([torch.zeros_like(logits), logits]),
    "in place": changed_in_place,
    "reshaped in place": lambda logits: logits.unsqueeze_(0).transpose_(1, 3)[0, 5],
    "compiled": lambda logits: torch.compile(lambda z: z.softmax(-1), backend="aot_eager")(logits),
    "autograd function": Doubled.apply,
    "our own loss": lambda logits: polykernel.ops.cross_entropy(logits, logits.argmin(-1)),
    "a second loss": lambda logits: functional.cross_entropy(logits.mT, logits.argmin(-1)),
}
PLAIN_READS = {
    "tolist": lambda logits: torch.tensor(logits.tolist()),
    "numpy": lambda logits: logits.detach().cpu().numpy(),
    "data": lambda logits: logits.data,
    "saved": saved_and_loaded,
    "printed": lambda logits: len(repr(logits)) > 300,
}


@pytest.mark.parametrize("read", DIFFERENTIABLE_READS.values(), ids=DIFFERENTIABLE_READS)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_loss_made_of_the_logits_has_its_gradient(native_device, computed, name, read):
    def loss_of(model):
        output = model(**batch(native_device))
        return output.loss + read(output.logits).sin().mean()

    assert_same_gradients(twins(causal_lm(name, layers=1), native_device), loss_of)
    assert len(computed) == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", PLAIN_READS.values(), ids=PLAIN_READS)
def test_reading_the_logits(native_device, computed, mode, read):
    models = twins(causal_lm("gemma2", layers=1).eval(), native_device)
    with mode():
        ours, eager = (model(**batch(native_device)) for model in models)
    facts = [(o.logits.shape, o.logits.dtype, o.logits.device, o.logits.requires_grad) for o in (ours, eager)]
    assert (facts[0], computed) == (facts[1], [])
    torch.testing.assert_close(*((o.loss, read(o.logits)) for o in (ours, eager)), rtol=1e-4, atol=1e-4)


def test_under_autocast_widening_reads_nothing_and_a_late_read_is_still_narrow(native_device, computed):
    models = twins(causal_lm("llama", layers=1), native_device)
    with torch.autocast(native_device.type, torch.bfloat16):
        ours, eager = (model(**batch(native_device)) for model in models)
    wide = ours.logits.float()
    assert computed == []
    ours.loss.backward()
    assert models[0].lm_head.weight.grad.dtype == torch.float32
    assert torch.equal(wide, wide.bfloat16().float())
    torch.testing.assert_close(ours.logits, eager.logits, rtol=0.05, atol=0.05)


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x + 1)


def give_own_forward(head):
    head.forward = lambda x: 2 * nn.Linear.forward(head, x)


class Halved(torch.Tensor):
    """Stands for a quantised weight, whose memory is not its value."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not functional.linear:
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args) / 2


def test_a_weight_of_a_tensor_subclass_is_left_to_it(calls):
    models = twins(causal_lm("llama", layers=1))
    for model in models:
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().as_subclass(Halved), False)
    assert_same_gradients(models, lambda model: model(**batch()).loss)
    assert [entry.kind for entry in polykernel.report(models[0]).skipped] == ["loss", "padding"]


UNPLAIN = {
    "hook": lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits),
    "pre-hook": lambda model: model.lm_head.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "subclass": lambda model: setattr(model.lm_head, "__class__", Shifted),
    "own forward": lambda model: give_own_forward(model.lm_head),
    "parametrized": lambda model: nn.utils.parametrizations.weight_norm(model.lm_head),
    "wrapped": lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head, nn.Tanh())),
}


@pytest.mark.parametrize("change", UNPLAIN.values(), ids=UNPLAIN)
def test_a_head_that_stops_being_plain_is_called(calls, change):
    models = twins(causal_lm("llama", layers=1))
    for model in models:
        change(model)
    assert_agree(*models)
    assert calls[FUSED] == 0


def doubled(function):
    return wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


class DoublingLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (doubled(func) if func is functional.linear else func)(*args, **kwargs or {})


@pytest.mark.parametrize(
    "patched",
    [
        lambda: patch.object(nn.Linear, "forward", doubled(nn.Linear.forward)),
        lambda: patch.object(functional, "linear", doubled(functional.linear)),
        lambda: patch.object(functional, "cross_entropy", doubled(functional.cross_entropy)),
        DoublingLinear,
    ],
)
def test_so_is_one_whose_torch_is_patched(calls, patched):
    models = twins(causal_lm("llama", layers=1))
    with patched():
        assert_agree(*models)
    assert calls[FUSED] == 0


@pytest.mark.parametrize("sharded", ["head", "model"])
def test_a_sharded_head(tmp_path, sharded):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, untouched = twins(causal_lm("llama", layers=1))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        for module in (model.lm_head, model) if sharded == "head" else (model,):
            fully_shard(module, mesh=mesh)
        ours, eager = model(**batch()), untouched(**batch())
        torch.testing.assert_close(ours.logits, eager.logits)
        (model(**batch()).loss + eager.loss).backward()
        torch.testing.assert_close(model.lm_head.weight.grad.full_tensor(), untouched.lm_head.weight.grad)
    finally:
        torch.distributed.destroy_process_group()


class OwnModel(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(64, 8), nn.Linear(8, 8), nn.Linear(8, 64)
        self.finish, self.criterion = (
            finish,
            nn.CrossEntropyLoss(torch.linspace(1, 2, 64), label_smoothing=0.1),
        )

    def forward(self, tokens, targets=None):
        logits = self.finish(self.head(self.mix(self.embed(tokens))))
        if targets is None:
            return logits
        return self.criterion(logits[:, :-1].contiguous().view(-1, 64), targets[:, 1:].reshape(-1))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def halve_gradient(logits):
    logits.register_hook(lambda grad: grad / 2)
    return logits


def halve_at_the_node(logits):
    logits.grad_fn.register_prehook(lambda grads: (grads[0] / 2,))
    return logits


def clamp_data(logits):
    logits.data = logits.data.clamp(-0.5, 0.5)
    return logits


def scaled_in_place(logits):
    before = logits * 2
    logits.mul_(3)
    return logits + before


@pytest.mark.parametrize(
    ("finish", "fused"),
    [
        (lambda logits: logits, True),
        (lambda logits: 3 * (logits.float() / 2).tanh() * 0.5, True),
        (lambda logits: logits.flatten(0, 1).reshape(logits.shape), True),
        (lambda logits: logits * -1, False),
        (lambda logits: logits.tanh().tanh(), False),
        (lambda logits: logits * 2 + torch.arange(64) / 9, False),
        (lambda logits: logits.view(64, -1).view(logits.shape), False),
        (lambda logits: logits.half().float(), False),
        (lambda logits: logits.detach() + 0 * logits, False),
        (scaled_in_place, False),
        (Reversed.apply, False),
        (halve_gradient, False),
        (halve_at_the_node, False),
        (clamp_data, False),
    ],
)
def test_your_own_model_whatever_it_does_to_its_logits(calls, computed, finish, fused):
    models = twins(OwnModel(finish))
    assert_same_gradients(models, lambda model: model(*batch().values()))
    assert (calls[FUSED], len(computed)) == (fused, not fused)
    assert [entry.kind for entry in polykernel.report(models[0]).skipped] == ([] if fused else ["loss"])
    assert type(models[0](batch()["input_ids"])) is torch.Tensor


class HeadAndLoss(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.head = nn.Linear(64, classes, bias=False)

    def forward(self, hidden, labels):
        return functional.cross_entropy(self.head(hidden).float().flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("mode", ["training", "autocast", "evaluation"])
@pytest.mark.parametrize(("tokens", "classes"), [(8, 128), (512, 4096)])
def test_a_warm_step_passes_through_few_files(native_device, tokens, classes, mode):
    model = polykernel.kernelize(HeadAndLoss(classes).to(native_device))
    hidden = torch.randn(2, tokens, 64, device=native_device, requires_grad=True)
    labels = torch.randint(classes, (2, tokens), device=native_device)
    labels[:, -1] = -100
    package, files = Path(polykernel.__file__).parent, set()

    def step():
        autocast = torch.autocast(native_device.type, torch.bfloat16, enabled=mode == "autocast")
        with autocast, torch.set_grad_enabled(mode != "evaluation"):
            loss = model(hidden, labels)
        if loss.requires_grad:
            with torch.autograd.set_multithreading_enabled(False):  # Only this thread is profiled.
                loss.backward()

    step()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        step()
    finally:
        sys.setprofile(None)
    ours = [path.relative_to(package).as_posix() for path in map(Path, files) if package in path.parents]
    (entry,) = polykernel.report(model).replaced
    assert (entry.calls, "ops/loss/loop.py" in ours) == (2, True)
    if native_device.type != "cpu":  # How much of a launch is Python depends on the vendor, and on TMA.
        ours = [file for file in ours if not file.startswith(("runtime/", "_compat/compiled_kernels"))]
    assert len(ours) <= 15, " ".join(sorted(ours))


@pytest.mark.parametrize(
    ("operands", "fused"),
    [
        (lambda weight: [weight], True),
        (lambda weight: [weight * 2, weight[:, 0]], True),
        (lambda weight: [weight, weight[0, 0]], False),
        (lambda weight: [weight.as_subclass(Halved)], False),
    ],
)
def test_a_head_that_is_a_call_of_linear(calls, operands, fused):
    model, tokens = nn.Embedding(64, 8), batch()["input_ids"].flatten()
    results = []
    for linear in (lambda *tensors: call_linear(model, tokens, *tensors), functional.linear):
        logits = linear(model(tokens), *operands(model.weight))
        results.append((gradients(model, functional.cross_entropy(logits, tokens)), logits))
    torch.testing.assert_close(*results)
    assert calls[FUSED] == fused


def test_detached_logits_give_a_loss_without_a_gradient():
    model, _ = twins(OwnModel(lambda logits: logits.detach()))
    assert not model(*batch().values()).requires_grad


def test_a_compiled_loss_function_is_fused_too(calls):
    models = twins(causal_lm("llama", layers=1))
    models[0].loss_function = torch.compile(models[0].loss_function, backend="aot_eager")
    assert_same_gradients(models, lambda model: model(**batch()).loss)
    assert calls[FUSED] == 1


def test_a_classifiers_head_is_left_alone():
    transformers = pytest.importorskip("transformers")
    model = transformers.LlamaForSequenceClassification(causal_lm("llama", layers=1).config)
    assert "loss" not in {entry.kind for entry in polykernel.report(polykernel.kernelize(model)).replaced}


def test_so_is_your_own_classifiers_whose_logits_can_be_read_after_a_step():
    model = OwnModel(lambda logits: logits)
    model.mix, model.head = nn.Linear(8, 64), nn.Linear(64, 64)
    with pytest.warns(UserWarning, match="replaced nothing"):
        polykernel.kernelize(model)
    (entry,) = polykernel.report(model).skipped
    assert (entry.kind, "head is a classifier" in entry.reason) == ("loss", True)


def test_a_copy_fuses_too_and_the_logits_hold_no_memory_for_ever(calls):
    model = copy.deepcopy(twins(causal_lm("gemma2", layers=1))[0])
    gc.disable()
    try:
        logits = weakref.ref(model(**batch()).logits.call)
        assert (calls[FUSED], logits()) == (1, None)
    finally:
        gc.enable()


class ClampsItsHead(OwnModel):
    def forward(self, tokens, targets=None):
        logits = self.head(self.embed(tokens))
        self.head.weight.data.clamp_(-0.1, 0.1)
        return self.criterion(logits.view(-1, 64), targets.view(-1))


def test_a_forward_that_changes_its_head_through_data_keeps_its_logits():
    with pytest.warns(UserWarning, match="replaced nothing"):
        models = twins(ClampsItsHead(None))
    tokens = batch()["input_ids"]
    assert_same_gradients(models, lambda model: model(tokens, tokens))
    assert "through .data" in polykernel.report(models[0]).skipped[0].reason
