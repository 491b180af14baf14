"""A target's log-probability with the trainers' metrics, and the divergence of two heads."""

import random

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from polykernel import ops
from polykernel.ops.catalogue import Maker
from polykernel.ops.loss import loop, reference
from polykernel.ops.loss.layout import Formula, Head
from polykernel.ops.loss.scores import linear_scores
from polykernel.runtime import KERNEL_DTYPES
from support import accuracy

OFFSET = 4  # A mean is rounded as its logits are, however near to zero it is.


def definition(head, target, formula):
    logits = functional.linear(*head)
    z = reference.transformed(logits, formula)
    return (
        *reference.log_probs_of(logits, target, formula, True),
        z.mean(1).detach() + OFFSET,
        z.softmax(1).square().sum(1).detach(),
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_scores(device, seed):
    draw, make = random.Random(seed), Maker(device, KERNEL_DTYPES[seed % 3], seed)
    classes, formula = (
        draw.choice([7, 64, 2500]),
        Formula(-100, 0.0, draw.choice([1.0, 0.6]), draw.choice([0.0, 4.0])),
    )
    args, target = (
        [make(5, 16), make(classes, 16) / 2, *[make(classes)] * (seed % 2)],
        make.integers(classes, 5),
    )
    outputs = [0, 1, 2, 3] if seed % 4 > 1 else [0, 2, 3]

    def chosen(function):
        return lambda x, weight, bias=None: [
            function(Head(x, weight, bias), target, formula)[i] for i in outputs
        ]

    def ours(*args):
        scores = linear_scores(*args)
        assert torch.equal(scores.predictions, functional.linear(*args[0]).argmax(1))
        return *scores[:2], scores.means + OFFSET, scores.collisions

    accuracy.check(chosen(ours), chosen(definition), args, needs=[0] if seed < 6 else None)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_a_reference_model_gets_its_policys_bits(device, dtype):
    make, formula = Maker(device, dtype), Formula(-100, 0.0, 1.0, 0.0)
    x, weight, target = make(6, 16), make(9001, 16), make.integers(9001, 6)
    expected = linear_scores(Head(x, weight, None), target, formula)
    for leaf in (x, weight):
        leaf.requires_grad_()
        assert all(map(torch.equal, linear_scores(Head(x, weight, None), target, formula), expected))


@pytest.mark.parametrize(("is_frozen", "passes"), [(True, 1), (False, 2)])
def test_a_frozen_head_needs_no_second_pass(native_device, monkeypatch, is_frozen, passes):
    make, runs, run = Maker(native_device, torch.float32), [], loop.ChunkLoop.run
    monkeypatch.setattr(loop.ChunkLoop, "run", lambda self: runs.append(1) or run(self))
    head = Head(make(6, 16).requires_grad_(), make(50, 16).requires_grad_(not is_frozen), None)
    linear_scores(head, make.integers(50, 6), Formula(-100, 0.0, 1.0, 0.0)).log_probs.sin().sum().backward()
    assert len(runs) == passes


def test_second_derivatives_of_scores(native_device):
    make, formula, results = Maker(native_device, torch.float32), Formula(-100, 0.0, 0.7, 0.0), []
    head, target = Head(make(4, 8).requires_grad_(), make(20, 8), None), make.integers(20, 4)
    for function in (linear_scores, definition):
        (first,) = torch.autograd.grad(
            function(head, target, formula)[0].sum(), head.input, create_graph=True
        )
        results.append(torch.autograd.grad(first.square().sum(), head.input))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def heads(device, tokens=5):
    make = Maker(device, torch.float32)
    return make(tokens, 8).requires_grad_(), make(30, 8).requires_grad_(), make(tokens, 12), make(30, 12)


@pytest.mark.parametrize("beta", [0.0, 0.25, 1.0])
def test_the_divergence_is_torchs_kl(device, beta):
    x, weight, teacher_input, teacher_weight = args = heads(device)
    student, teacher = (
        torch.distributions.Categorical(logits=each / 2)
        for each in (x @ weight.T, teacher_input @ teacher_weight.T)
    )
    kl, mixture = (
        torch.distributions.kl_divergence,
        torch.distributions.Categorical(beta * teacher.probs + (1 - beta) * student.probs),
    )
    expected = {0: kl(teacher, student), 1: kl(student, teacher)}.get(
        beta, beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
    )
    found = ops.linear_divergence(*args, beta=beta, temperature=2.0, return_entropy=True)
    torch.testing.assert_close(found, (expected.mean(), student.entropy().mean()))


@pytest.mark.parametrize("beta", [0.0, 0.25, 1.0])
def test_masked_tokens_and_classes_add_nothing(device, beta):
    x, weight, teacher_input, teacher_weight = heads(device)
    bias, mask = (
        torch.zeros(30, device=device).index_fill_(0, torch.arange(20, 30, device=device), -torch.inf),
        torch.arange(5, device=device) < 3,
    )
    teacher_input[3:] = torch.nan
    ours = ops.linear_divergence(
        x, weight, teacher_input, teacher_weight, beta=beta, mask=mask, linear_bias=bias, teacher_bias=bias
    )
    expected = ops.linear_divergence(x[:3], weight[:20], teacher_input[:3], teacher_weight[:20], beta=beta)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, (x, weight))) for loss in (ours, expected)))


def test_a_teacher_of_another_dtype(device):
    x, weight, *teacher = heads(device)
    narrow = [each.bfloat16() for each in teacher]
    torch.testing.assert_close(
        *(ops.linear_divergence(x, weight, *each) for each in (narrow, teacher)), rtol=0.02, atol=0
    )


def test_the_divergence_counts_eagers_flops(native_device):
    with FlopCounterMode(display=False) as counter:
        ops.linear_divergence(*heads(native_device)).backward()
    assert counter.get_total_flops() == 2 * 5 * 30 * (3 * 8 + 12)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beta": 1.5}, ValueError, "beta must be between"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"reduction": "none"}, ValueError, "reduction"),
        ({"mask": torch.ones(5)}, TypeError, "mask must have dtype"),
        ({"mask": torch.ones(4, dtype=torch.bool)}, ValueError, "mask must have shape"),
        ({"teacher_weight": torch.ones(29, 12)}, ValueError, "teacher_weight must have shape"),
        ({"teacher_input": torch.ones(4, 12)}, ValueError, "teacher_input must have shape"),
        ({"teacher_bias": torch.ones(3)}, ValueError, "teacher_bias must have shape"),
        (
            {"teacher_weight": torch.ones(30, 12).half()},
            TypeError,
            "teacher_weight must have teacher_input's",
        ),
    ],
)
def test_a_bad_argument_of_the_divergence(options, error, message):
    given = dict(
        zip(
            ("input", "linear_weight", "teacher_input", "teacher_weight"),
            heads(torch.device("cpu")),
            strict=True,
        )
    )
    with pytest.raises(error, match=message):
        ops.linear_divergence(**given | options)


@pytest.mark.parametrize("create_graph", [False, True], ids=["chunks", "reference"])
def test_a_masked_tokens_nan_reaches_no_gradient_of_the_divergence(native_device, create_graph):
    torch.manual_seed(0)
    x, weight, taught, teacher = (torch.randn(n, 8, device=native_device) for n in (4, 9, 4, 9))
    x[0] = taught[0] = float("nan")
    weights, mask = (weight.requires_grad_(), teacher.requires_grad_()), ~x[:, 0].isnan()
    masked = ops.linear_divergence(x, weight, taught, teacher, beta=0.5, mask=mask)
    alone = ops.linear_divergence(x[1:], weight, taught[1:], teacher, beta=0.5)
    found = torch.autograd.grad(masked, weights, create_graph=create_graph)
    torch.testing.assert_close(found, torch.autograd.grad(alone, weights))
