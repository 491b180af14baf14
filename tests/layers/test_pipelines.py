"""`kernelize`, `report` and `restore` on the pipelines of diffusers and transformers."""

import accelerate
import diffusers
import pytest
import torch
import transformers
from diffusers.hooks import apply_group_offloading
from tokenizers import Tokenizer, models, pre_tokenizers

import polykernel


def flux_pipeline():
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    latents = {"latent_channels": 1, "shift_factor": 0.0, "block_out_channels": (4,), "norm_num_groups": 1}
    text = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(**latents),
        transformer=diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes),
        text_encoder_2=transformers.T5EncoderModel(text),
        **dict.fromkeys(("text_encoder", "tokenizer", "tokenizer_2")),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def image_of(pipeline):
    generator = torch.Generator().manual_seed(0)
    prompt, pooled = (
        torch.randn(shape, generator=generator).to(pipeline._execution_device)
        for shape in ((1, 3, 8), (1, 8))
    )
    options = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt", "generator": generator}
    return pipeline(prompt_embeds=prompt, pooled_prompt_embeds=pooled, **options).images.cpu()


def rotations(pipeline):
    return {each.path: each.calls for each in polykernel.report(pipeline).replaced if each.kind == "rope"}


ATTENTION = "transformer.transformer_blocks.0.attn", "transformer.single_transformer_blocks.0.attn"


def test_a_pipeline_of_diffusers(native_device):
    pipeline = flux_pipeline().to(native_device)
    expected, config = image_of(pipeline), dict(pipeline.config)
    assert polykernel.kernelize(pipeline) is pipeline
    torch.testing.assert_close(image_of(pipeline), expected, rtol=1e-4, atol=1e-4)
    assert rotations(pipeline) == dict.fromkeys(ATTENTION, 4)
    components = {each.path.partition(".")[0] for each in polykernel.report(pipeline).replaced}
    assert components == {"transformer", "vae", "text_encoder_2"}
    assert polykernel.restore(pipeline) is pipeline
    assert not polykernel.report(pipeline).replaced
    assert dict(pipeline.config) == config
    assert torch.equal(image_of(pipeline), expected)


def by_groups(level, **options):
    def offload(pipeline, device):
        pipeline.vae.to(device)
        apply_group_offloading(pipeline.transformer, device, offload_type=level, **options)

    return offload


def sequentially(pipeline, device):
    if device.type != "cpu":
        return pipeline.enable_sequential_cpu_offload(device=device)
    # That would ask for "cpu:0", on which Accelerate fails.
    return [accelerate.cpu_offload(each, device) for each in (pipeline.transformer, pipeline.vae)]


OFFLOADS = {
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "sequential": sequentially,
    "blocks": by_groups("block_level", num_blocks_per_group=1),
    "leaves": by_groups("leaf_level"),
}


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "model" else [pytest.mark.slow]) for name in OFFLOADS]
)
def test_offloading_before_or_after(name, is_first, native_device):
    expected, pipeline = image_of(flux_pipeline().to(native_device)), flux_pipeline()
    steps = [lambda: OFFLOADS[name](pipeline, native_device), lambda: polykernel.kernelize(pipeline)]
    for step in steps if is_first else steps[::-1]:
        step()
    for _ in range(2):  # A pipeline sets its hooks anew after each call.
        torch.testing.assert_close(image_of(pipeline), expected, rtol=1e-4, atol=1e-4)
    assert rotations(pipeline) == dict.fromkeys(ATTENTION, 8)
    polykernel.restore(pipeline)
    torch.testing.assert_close(image_of(pipeline), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_modular_pipeline():
    pipeline = diffusers.FluxModularPipeline(blocks=diffusers.FluxAutoBlocks())
    pipeline.update_components(transformer=flux_pipeline().transformer)
    assert polykernel.kernelize(pipeline) is pipeline
    assert rotations(pipeline) == dict.fromkeys(ATTENTION, 0)


def test_a_pipeline_of_transformers(native_device):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate("abcdefgh")}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, eos_token_id=None, **sizes))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=native_device)
    expected = pipeline("b c d", max_new_tokens=3, do_sample=False)
    assert polykernel.kernelize(pipeline) is pipeline
    assert pipeline("b c d", max_new_tokens=3, do_sample=False) == expected
    assert rotations(pipeline)["model.model.layers.0.self_attn"] > 0
    assert not polykernel.report(polykernel.restore(pipeline)).replaced


def test_anything_else_is_an_error():
    for function in (polykernel.kernelize, polykernel.report, polykernel.restore):
        with pytest.raises(TypeError, match="or a pipeline; got DDIMScheduler"):
            function(diffusers.DDIMScheduler())
