"""Padded and packed batches, and what a model makes of them."""

import torch

import polykernel

MASKS = {
    "right": ("11111111", "11111000", "11000000"),
    "left": ("11111111", "00011111", "00000011"),
    "both sides": ("01111110", "00111000", "11111111"),
    "holes": ("11011101", "01101100", "11111111"),
    "an empty row": ("11111000", "00000000", "11111111"),
    "one token": ("00000000", "00010000"),
    "one row": ("11111000",),
}


def padded(mask, device, *, labels="real"):
    """`mask` is a name in MASKS, or its rows. The "real" tokens have labels, or "all", or there are None."""
    rows = [[*map(int, row)] for row in (MASKS[mask] if isinstance(mask, str) else mask)]
    mask = torch.tensor(rows)
    tokens = torch.randint(3, 64, mask.shape, generator=torch.Generator().manual_seed(2))
    inputs = {"input_ids": tokens * mask, "attention_mask": mask}
    if labels is not None:
        inputs["labels"] = tokens.masked_fill(mask == 0, -100) if labels == "real" else tokens
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def packed(rows, device):
    """Each row is the lengths of its documents."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    tokens = torch.randint(3, 64, positions.shape, generator=torch.Generator().manual_seed(2)).to(device)
    return {"input_ids": tokens, "labels": tokens, "position_ids": positions.to(device), "use_cache": False}


def stepped(model, inputs, loss_of=lambda output: output.loss):
    torch.manual_seed(1)
    model.zero_grad()
    loss = loss_of(model(**inputs))
    loss.backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"loss": loss.detach(), **found}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


def assert_same_step(models, inputs, **options):
    assert_close(*(stepped(model, inputs, **options) for model in models))


def entry(model, kind):
    """The first of that kind."""
    found = polykernel.report(model)
    return next(each for each in (*found.replaced, *found.skipped) if each.kind == kind)


def counts(model, kind):
    return entry(model, kind).calls, sum(entry(model, kind).fallbacks.values())


def reasons(model, kind):
    return " ".join([entry(model, kind).reason, *entry(model, kind).fallbacks])
