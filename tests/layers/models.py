"""Small models, and the comparison of a kernelized model with its untouched twin."""

import copy

import pytest
import torch
from torch import nn

import polykernel

WIDTH = 16


class Norm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.tiny = 1e-6

    def forward(self, hidden):
        wide = hidden.float()
        return self.scale * (wide / torch.sqrt((wide * wide).mean(-1, keepdim=True) + self.tiny)).type_as(
            hidden
        )


class MLP(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24)
        self.down = nn.Linear(24, WIDTH)
        self.act = act or nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.mlp = nn.Linear(WIDTH, WIDTH), Norm(), MLP()

    def forward(self, x):
        x = x + self.mix(x)
        return x + self.mlp(self.norm(x))


def causal_lm(model_type, layers=2, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = {**sizes, **tokens, "head_dim": 8, "num_hidden_layers": layers, **options}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **settings)
    )


def encoder(model_type="bert", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=64, pad_token_id=0, **sizes, **options)
    return transformers.AutoModelForMaskedLM.from_config(config).eval()


_MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 0.75},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 24,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}


def mixture(model_type, **options):
    """A model that sends each token to two of four experts."""
    return causal_lm(model_type, **{"num_experts_per_tok": 2, **_MIXTURES[model_type], **options})


def twins(model, device="cpu"):
    """The model kernelized, and a copy that is not, with weights under which every factor matters."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3 if parameter.dim() == 1 else 0.1)
    model.to(device)
    untouched = copy.deepcopy(model)
    return polykernel.kernelize(model), untouched


def step(model, call=None):
    """The output and all gradients of one step on a fixed input."""
    torch.manual_seed(1)
    model.zero_grad()
    call = model if call is None else call
    like = next(model.parameters())
    if hasattr(model, "generate"):
        tokens = torch.randint(3, 64, (2, 7)).to(like.device)
        positions = torch.tensor([[0], [5]]) + torch.arange(7) * torch.tensor([[1], [2]])
        options = {"attention_mask": torch.ones_like(tokens), "position_ids": positions.to(like.device)}
        result = call(tokens, labels=tokens, use_cache=False, **options)
        results, loss = {"output": result.logits}, result.loss
    else:
        x = torch.randn(2, 3, WIDTH).to(like).requires_grad_()
        output = call(x)
        results, loss = {"output": output}, (output * torch.randn(output.shape).to(output)).sum()
    loss.backward()
    if not hasattr(model, "generate"):
        results["input"] = x.grad
    return results | {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_agree(model, untouched, call=None):
    torch.testing.assert_close(step(model, call), step(untouched), rtol=1e-3, atol=2e-5)


def kinds(entries):
    return {entry.path: entry.kind for entry in entries}


def batch(device="cpu"):
    tokens = torch.randint(3, 64, (2, 7), generator=torch.Generator().manual_seed(2)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 4 == 0, -100)}


def gradients(model, loss):
    names, parameters = zip(*((n, p) for n, p in model.named_parameters() if p.requires_grad), strict=True)
    found = torch.autograd.grad(loss, parameters, allow_unused=True)
    return {"loss": loss, **dict(zip(names, found, strict=True))}


def assert_same_gradients(models, loss_of):
    torch.testing.assert_close(*(gradients(model, loss_of(model)) for model in models), rtol=1e-3, atol=2e-5)
