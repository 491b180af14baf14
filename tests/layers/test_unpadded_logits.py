"""The logits of a call that dropped its pads."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layers.batches import MASKS, assert_close, assert_same_step, counts, entry, padded, reasons, stepped
from layers.models import causal_lm, twins
from layers.test_logits import MEMORY, OBSERVERS, accumulated, grads, penalised, retained
from setups.training import with_lora
from torch.nn.attention import SDPBackend, sdpa_kernel

import polykernel
from polykernel.layers.attention.packing import Packing
from polykernel.layers.padding.rerun import Rerun


@pytest.fixture
def llamas(native_device):
    return twins(causal_lm("llama").train(), native_device)


@pytest.fixture
def inputs(native_device):
    return padded("both sides", native_device)


@pytest.fixture
def reruns(monkeypatch):
    times, logits = [], Rerun.logits
    monkeypatch.setattr(Rerun, "logits", lambda *args: times.append(1) or logits(*args))
    return times


def in_place(logits):
    view = logits[1]
    logits.mul_(2)
    return view.detach(), logits.detach()


READS = {
    "argmax": lambda x: x.argmax(-1),
    "index": lambda x: x[1, -1],
    "list": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "cast": lambda x: x.double().float().sum(-1),
    "copy": lambda x: copy.copy(x).detach(),
    "cat": lambda x: torch.cat([x, x]),
    "keyword": lambda x: torch.softmax(input=x, dim=-1),
    "data": lambda x: x.data,
    "text": lambda x: len(repr(x).partition("grad_fn")[0]) // 50,
    "in place": in_place,
    "subclass": lambda x: x.as_subclass(torch.Tensor),
    "compiled": torch.compile(lambda x: x.sin() + 1, backend="eager"),
    "compiled whole": torch.compile(lambda x: x.cos() + 1, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_gives_eagers_values_everywhere(llamas, inputs, read, reruns):
    assert_close(*(READS[read](model(**inputs).logits) for model in llamas))
    assert reruns == [1]


def test_later_calls_keep_their_pads_and_the_report_says_why(llamas, inputs, reruns):
    for _ in range(3):
        assert_close(*(model(**inputs).logits.sum(-1) for model in llamas))
    assert reruns == [1] and counts(llamas[0], "padding") == (1, 2)
    assert "reads the logits" in entry(llamas[0], "padding").reason


def test_reads_in_evaluation_leave_training_alone(llamas, inputs):
    with torch.inference_mode():
        assert_close(*(model.eval()(**inputs).logits.sum(-1) for model in llamas))
    assert_same_step([model.train() for model in llamas], inputs)
    assert counts(llamas[0], "padding") == (2, 0)


def test_a_loop_that_never_reads_them_computes_nothing(llamas, inputs, reruns, computed):
    for _ in range(2):
        output = llamas[0](**inputs)
        assert output.logits.to(torch.float32).shape == (3, 8, 64) and output.logits.requires_grad
        loss, output = output.loss, None
        loss.backward()
    assert reruns == computed == []


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.cos() / x.numel()


@pytest.mark.parametrize("extra", [lambda x: x.sin().mean(), lambda x: x.double().sin().mean(), Sine.apply])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_loss_of_all_positions_has_eagers_gradients(llamas, inputs, extra, reentrant):
    for model in llamas if reentrant is not None else ():
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(llamas, inputs, loss_of=lambda output: output.loss + extra(output.logits))
    assert counts(llamas[0], "padding") == (1, 0)


@pytest.mark.parametrize(
    "gradient", [retained, accumulated, penalised, lambda _, out: torch.autograd.grad(out.loss, out.logits)]
)
def test_their_own_gradient(native_device, gradient):
    models = twins(causal_lm("llama", attn_implementation="eager"), native_device)
    assert_close(*(gradient(model, model(**padded("right", native_device))) for model in models))
    assert entry(models[0], "padding").calls == 1


@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
def test_a_hook_on_them_changes_the_gradients(llamas, inputs, observe):
    for model in llamas:
        observe(output := model(**inputs))
        output.loss.backward()
    assert_close(*map(grads, llamas))


@pytest.mark.parametrize("take", MEMORY.values(), ids=MEMORY)
def test_their_memory(llamas, inputs, take):
    assert_close(*(take(model(**inputs).logits).detach().cpu().numpy() for model in llamas))


def test_a_read_after_backward_in_another_mode_with_reused_inputs(native_device, inputs):
    def late(model):
        torch.manual_seed(0)
        own = {name: each.clone() for name, each in inputs.items()}
        output = model.train()(**own)
        output.loss.backward()
        own["input_ids"].fill_(4)
        model.eval()
        with torch.autocast(native_device.type, torch.bfloat16), torch.inference_mode():
            return output.logits.clone(), torch.rand(1), model.training

    assert_close(*map(late, twins(causal_lm("gpt2"), native_device)))


@pytest.mark.parametrize("change", ["step", "convert"])
def test_a_first_read_after_the_weights_have_changed_finds_zeros_at_the_pads(native_device, change):
    models, inputs = [*twins(causal_lm("llama"), native_device)], padded("right", native_device)
    ours, eager = (model(**inputs) for model in models)
    ours.loss.backward()
    if change == "step":
        torch.optim.AdamW(models[0].parameters(), 1e-3, fused=True).step()
    else:
        models[0].double()
    assert_close(ours.logits + 0, eager.logits * inputs["attention_mask"][..., None])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_they_outlive_the_model_and_keep_its_weights_only_as_a_graph_does(native_device, inputs, mode):
    model, untouched = twins(causal_lm("llama"), native_device)
    with mode():
        logits, weight = model(**inputs).logits, weakref.ref(model.model.norm.weight)
    del model
    assert (weight() is None) == (mode is not torch.enable_grad)
    assert_close(logits + 0, untouched(**inputs).logits)


def test_nothing_outlives_the_output(llamas, inputs, monkeypatch):
    stepped(llamas[0], inputs)
    made, start = [], Packing.__init__
    monkeypatch.setattr(Packing, "__init__", lambda *args: made.append(weakref.ref(args[0])) or start(*args))
    gc.disable()
    try:
        output = llamas[0](**inputs)
        first, loss = weakref.ref(output.logits.first), output.loss
        del output
        assert first() is None and loss.requires_grad
        loss.backward()
        assert made[0]() is None
    finally:
        gc.enable()


def test_unpad_gives_zeros_and_runs_nothing_again(llamas, inputs, reruns):
    model, real = polykernel.kernelize(llamas[0], unpad=True), inputs["attention_mask"][..., None]
    for _ in range(2):
        assert_close(model(**inputs).logits + 0, llamas[1](**inputs).logits * real)
    assert_same_step(llamas, inputs, loss_of=lambda output: output.loss + (output.logits * real).sin().mean())
    assert reruns == [] and "reads" not in reasons(model, "padding")


def test_a_step_too_small_to_show_in_half_precision_is_noticed(native_device):
    model, inputs = twins(causal_lm("llama"), native_device)[0].bfloat16(), padded("right", native_device)
    output = model(**inputs)
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), 1e-4, fused=True).step()
    assert output.logits[0].any() and not output.logits[2, 2:].any()


def test_a_read_sees_the_adapter_and_the_hooks_of_the_call(llamas, inputs):
    def late(model):
        model, seen = with_lora(model), []
        with torch.no_grad(), model.disable_adapter():
            reference = model(**inputs).logits
        model.get_base_model().model.norm.register_forward_hook(lambda *call: seen.append(1) or 2 * call[2])
        return reference + 0, len(seen)

    assert_close(*map(late, llamas))
    assert entry(llamas[0], "padding").calls == 1


def test_backward_in_another_state_than_the_read(llamas, inputs):
    def gradients(model):
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(**inputs).logits.sin().mean()
        model.eval()
        return torch.autograd.grad(loss, [*model.parameters()])

    assert_close(*map(gradients, llamas))


@pytest.mark.parametrize("loss_of", [Sine.apply, lambda x: x.sin().mean()])
@pytest.mark.parametrize("scale", [None, 1.0, 1.1])
def test_gradients_go_to_the_tensors_of_the_call_and_nowhere_else(llamas, inputs, loss_of, scale):
    def gradients(model):
        weights = {name: x * scale if scale else x for name, x in model.named_parameters()}
        logits = torch.func.functional_call(model, weights, (), inputs).logits
        return torch.autograd.grad(loss_of(logits), [*weights.values()])

    assert_close(*map(gradients, llamas))
    assert entry(llamas[0], "padding").calls == 1
    assert all(each.grad is None for each in llamas[0].parameters())


def test_the_gradient_of_embeddings_that_were_passed_in(llamas, inputs):
    def gradient(model):
        embeds = 2 * model.get_input_embeddings()(inputs["input_ids"])
        logits = model(**inputs | {"input_ids": None, "inputs_embeds": embeds}).logits
        return torch.autograd.grad(logits.sin().sum(), [embeds, model.get_input_embeddings().weight])

    assert_close(*map(gradient, llamas))


def test_second_derivatives_through_them(llamas, inputs):
    def penalty_gradients(model):
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(**inputs).logits.sin().mean()
        first = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), [*model.parameters()])

    assert_close(*map(penalty_gradients, llamas))


def test_threads_that_share_a_model(llamas, native_device):
    batches = [padded(mask, native_device) for mask in MASKS if mask != "one token"] * 6
    with ThreadPoolExecutor(4) as pool:
        assert_close(*([*pool.map(lambda each, m=model: m(**each).loss, batches)] for model in llamas))
