"""Small diffusers models, with inputs for them."""

import pytest
import torch


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """TF32 would make much of a difference in the last place. It applies in modules that import this."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def flux(diffusers, make):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 4, 8)}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        **sizes,
    )
    places = {"img_ids": torch.arange(18.0).view(6, 3), "txt_ids": torch.zeros(3, 3)}
    texts = {"encoder_hidden_states": make(2, 3, 8), "pooled_projections": make(2, 8)}
    return model, {"hidden_states": make(2, 6, 4), "timestep": make(2).abs() / 100, **texts, **places}


def sd3(diffusers, make):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "caption_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        num_layers=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        pos_embed_max_size=4,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
        **sizes,
    )
    texts = {"encoder_hidden_states": make(2, 3, 8), "pooled_projections": make(2, 8)}
    return model, {"hidden_states": make(2, 4, 4, 4), "timestep": torch.tensor([1, 5]), **texts}


def wan(diffusers, make):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(in_channels=4, num_layers=1, rope_max_seq_len=8, **sizes)
    others = {"timestep": torch.tensor([1, 5]), "encoder_hidden_states": make(2, 3, 8)}
    return model, {"hidden_states": make(2, 4, 2, 4, 4), **others}


def wan_by_token(diffusers, make):
    """As Wan 2.2 is called, with a time step for each token."""
    model, inputs = wan(diffusers, make)
    return model, inputs | {"timestep": torch.arange(16).view(2, 8)}


def sdxl(diffusers, make):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        attention_head_dim=2,
        cross_attention_dim=8,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )
    added = {"text_embeds": make(2, 8), "time_ids": make(2, 6)}
    others = {"encoder_hidden_states": make(2, 3, 8), "added_cond_kwargs": added}
    return model, {"sample": make(2, 4, 4, 4), "timestep": torch.tensor([1, 5]), **others}


def vae(diffusers, make):
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2), {"sample": make(1, 3, 4, 4)}


def build(family, dtype=torch.float32):
    """The inputs are the same, but for rounding, in every dtype."""
    torch.manual_seed(0)
    model, inputs = family(
        pytest.importorskip("diffusers"), lambda *shape: torch.randn(shape).bfloat16().to(dtype)
    )
    return model, inputs
