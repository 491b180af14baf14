import statistics
import sys
from functools import partial
from types import SimpleNamespace

import bitsandbytes
import peft
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from polykernel import ops
from polykernel.measure.compare import compare
from polykernel.measure.compare.agreement import check_training
from polykernel.measure.compare.batches import causal_batch, random_batch
from polykernel.measure.compare.contenders import Contender
from polykernel.measure.compare.jobs import plan_job
from polykernel.measure.compare.lora import quantized, with_lora
from polykernel.measure.compare.models import (
    copy_sharing_weights,
    fp32_copy,
    random_model,
    weight_bytes,
    weight_count,
)
from polykernel.measure.compare.phases import Decoder
from polykernel.measure.compare.sources import find_source
from polykernel.measure.compare.tasks import Task
from polykernel.measure.errors import MeasureError
from polykernel.measure.timing import silent
from polykernel.runtime import choose_backend

SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 128}
CPU = torch.device("cpu")


def llama(**settings):
    return transformers.LlamaConfig(**{**SHAPE, "intermediate_size": 96, **settings})


def bert(head="ForMaskedLM"):
    return transformers.BertConfig(**SHAPE, intermediate_size=96, architectures=[f"Bert{head}"])


def t5(**settings):
    shape = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "vocab_size": 128}
    return transformers.T5Config(**shape, decoder_start_token_id=0, **settings)


def bart(**settings):
    stack = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    return transformers.BartConfig(d_model=64, vocab_size=128, **stacks, **settings)


def plan(name, batch, length=None, span=None, config=None, task=Task.CAUSAL_LM):
    skeleton = random_model(config or llama(), torch.device("meta"), torch.float32, task)
    sizes = {"batch": batch, "length": length, "span": span}
    return plan_job(name, task, skeleton, CPU, **sizes, unpad=False, optimizer=False)


@pytest.fixture
def run(native_device, tmp_path):
    def run(config, **options):
        config.save_pretrained(tmp_path)
        small = {"dtype": "fp32", "batch": 2, "length": 16, "seconds": 1e-3}
        small["tokens"] = 4 if find_source(str(tmp_path), True, False).task.decodes else None
        return compare(str(tmp_path), random_weights=True, device=str(native_device), **small | options)

    return run


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_llama_agrees_on_the_kernels(run, native_device, dtype):
    found = run(llama(), dtype=dtype)
    assert found.agrees
    assert set(found.backends) - {"torch"} == {choose_backend(native_device, [torch.float32]).backend}
    assert {"rms_norm", "gated_mlp", "rope"} <= {group.kind for group in found.replaced}
    for check, fp32_limit in ((found.loss, 1e-4), (found.gradients, 1e-3)):
        assert check.limit == (fp32_limit if dtype == "fp32" else 2 * check.eager_distance)
    weights = found.parameters * (4 if dtype == "fp32" else 2)
    assert weights < found.decode.results["eager"].peak_bytes
    assert 2 * weights <= found.train.results["eager"].peak_bytes


def test_dropout_does_not_reach_the_check(run):
    found = run(transformers.GPT2Config(**SHAPE, resid_pdrop=0.5, max_position_embeddings=16))
    assert found.agrees
    assert (found.decode.same_tokens, found.decode.matching_tokens, found.decode.prompt_length) == (
        True,
        4,
        8,
    )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_kernel_that_ignores_the_weight_disagrees(run, monkeypatch, dtype):
    rms_norm = ops.rms_norm

    def wrong(x, weight, *args, **options):
        return rms_norm(x, weight - weight.detach() + 1, *args, **options)

    monkeypatch.setattr(ops, "rms_norm", wrong)
    found = run(llama(), dtype=dtype)
    assert not found.agrees
    assert not found.loss.agrees


@pytest.mark.parametrize(("dtype", "error"), [("fp32", 0.002), ("bf16", 0.1)])
def test_a_kernel_with_one_wrong_gradient_disagrees(run, monkeypatch, dtype, error):
    rms_norm = ops.rms_norm

    def wrong(x, weight, *args, **options):
        return rms_norm(x, weight + error * (weight - weight.detach()), *args, **options)

    monkeypatch.setattr(ops, "rms_norm", wrong)
    found = run(llama(), dtype=dtype)
    assert (found.agrees, found.loss.agrees, found.gradients.agrees) == (False, True, False)


def test_other_tokens_are_noticed(run, monkeypatch):
    monkeypatch.setattr(ops, "rms_norm", lambda x, weight, *args, **options: -x * weight)
    decode = run(llama()).decode
    assert (decode.same_tokens, decode.matching_tokens) == (False, 0)


def test_a_failing_kernel_is_an_error(run, monkeypatch):
    monkeypatch.setattr(ops, "rms_norm", lambda *args, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(llama())


def test_the_decoder_gives_the_tokens_of_generate_and_uses_its_cache():
    model = random_model(llama(initializer_range=0.3, eos_token_id=None), torch.device("cpu"), torch.float32)
    prompt, lengths = torch.arange(3, 8)[None], []
    expected = model.eval().generate(prompt, do_sample=False, max_new_tokens=4)[:, 5:]
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    decoder = Decoder(Contender(model), prompt)
    for _ in range(3):
        decoder.step()
    assert torch.equal(torch.cat(decoder.tokens, dim=1), expected)
    assert lengths == [5, 1, 1, 1]


@pytest.mark.slow
def test_compiled_layers_share_their_graphs(run, monkeypatch):
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    found = run(llama(num_hidden_layers=14), rivals=["compile"])
    assert found.train.failures == found.decode.failures == {}
    assert 2 < len(graphs) < 14


def install_liger(monkeypatch, apply):
    liger = SimpleNamespace(MODEL_TYPE_TO_APPLY_LIGER_FN={"llama": apply})
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.monkey_patch", liger)


def test_ligers_patches_reach_only_its_own_model(run, monkeypatch):
    rotate, forward = modeling_llama.apply_rotary_pos_emb, modeling_llama.LlamaModel.forward
    patched, callers, rotations = [], [], []

    def apply(model):
        patched.append(model.model)
        modeling_llama.apply_rotary_pos_emb = lambda *args: rotations.append(1) or rotate(*args)
        modeling_llama.LlamaModel.forward = lambda self, **kw: callers.append(self) or forward(self, **kw)

    install_liger(monkeypatch, apply)
    found = run(llama(), rivals=["liger"])
    assert "liger" in found.train.results and "liger" in found.decode.results
    assert set(callers) == set(patched)
    assert len(rotations) == 2 * len(callers)
    assert (modeling_llama.apply_rotary_pos_emb, modeling_llama.LlamaModel.forward) == (rotate, forward)


def test_a_rival_that_breaks_while_patching_leaves_no_trace(run, monkeypatch):
    def apply(model):
        modeling_llama.LlamaMLP.__call__ = None
        raise RuntimeError("too new")

    install_liger(monkeypatch, apply)
    found = run(llama(), rivals=["liger"])
    assert found.train.failures == found.decode.failures == {"liger": "RuntimeError: too new"}
    assert "__call__" not in vars(modeling_llama.LlamaMLP)


def test_chat_lengths_are_seeded_and_skewed():
    job = plan("padded", 16, 512)
    sizes = [size for (size,) in job.lengths]
    assert job == plan("padded", 16, 512)
    assert max(sizes) == 512 and sizes != sorted(sizes)
    assert statistics.median(sizes) < statistics.mean(sizes) == job.real_share * 512 < 256


def test_even_lengths():
    padded = plan("padded", 8, span=(128, 1024))
    assert (padded.length, padded.real_share) == (1024, 0.5625)
    assert sorted(padded.lengths) == [[size] for size in range(128, 1025, 128)]
    (documents,) = plan("packed", 1, 16384, (256, 1024)).lengths
    assert (sum(documents), min(documents)) == (16384, 256) and 950 < max(documents) <= 1024


@pytest.mark.parametrize("length", [2, 7, 100, 5000])
def test_a_packed_row_is_full_and_only_its_documents_must_fit_the_model(length):
    for row in plan("packed", 2, length, config=llama(max_position_embeddings=16)).lengths:
        assert sum(row) == length and 1 <= min(row) <= max(row) <= 16


def test_a_packed_batch_is_the_flattening_collators():
    job = plan("packed", 1, 40)
    batch = random_batch(job, llama(), CPU)
    documents = [{"input_ids": ids.tolist()} for ids in batch.tokens[0].split(job.lengths[0])]
    expected = transformers.DataCollatorWithFlattening()(documents)
    found = {**batch.inputs, "labels": batch.labels}
    assert found.pop("use_cache") is False
    torch.testing.assert_close(found, dict(expected))


@pytest.mark.parametrize(
    ("config", "task"), [(llama(), Task.CAUSAL_LM), (bert(), Task.MASKED_LM), (bart(), Task.SEQ2SEQ)]
)
def test_a_padded_batch_has_its_pads_on_the_right_and_no_labels_there(config, task):
    job = plan("padded", 4, 64, config=config, task=task)
    batch = random_batch(job, config, CPU)
    mask, labelled = batch.inputs["attention_mask"], batch.labels != -100
    assert mask.tolist() == [[1] * size + [0] * (64 - size) for (size,) in job.lengths]
    assert batch.real_tokens == mask.sum()
    assert (batch.tokens[mask == 0] == (config.pad_token_id or 0)).all()
    assert not labelled[mask == 0].any() and labelled.any(1).all()
    assert labelled[mask == 1].all() == (task is not Task.MASKED_LM)


@pytest.mark.parametrize(
    ("config", "job", "dtype", "architecture"),
    [
        (llama(), "padded", "bf16", "LlamaForCausalLM"),
        (llama(), "packed", "bf16", "LlamaForCausalLM"),
        (llama(), "packed", "fp32", "LlamaForCausalLM"),
        (bert(), "padded", "fp32", "BertForMaskedLM"),
        (bert("ForPreTraining"), "full", "bf16", "BertForMaskedLM"),
        (t5(), "padded", "bf16", "T5ForConditionalGeneration"),
        (bart(), "padded", "fp32", "BartForConditionalGeneration"),
    ],
)
@pytest.mark.slow
def test_each_kind_of_model_trains_on_its_jobs(run, config, job, dtype, architecture):
    found = run(config, job=job, dtype=dtype, batch=4, length=32)
    assert (found.agrees, found.architecture, found.job.name) == (True, architecture, job)
    assert (found.decode is None) == (architecture == "BertForMaskedLM")
    result = found.train.results["polykernel"]
    assert result.tokens_per_second * result.seconds == pytest.approx(found.job.real_share * 4 * 32)


@pytest.mark.parametrize(
    ("config", "options", "architecture"),
    [
        (bert("Model"), {}, "BertModel"),
        (bert("ForSequenceClassification"), {"dtype": "bf16"}, "BertModel"),
        (t5(architectures=["T5EncoderModel"]), {}, "T5EncoderModel"),
        (llama(), {"embeddings": True, "tokens": None}, "LlamaModel"),
    ],
)
def test_embedding_is_a_forward_pass(run, config, options, architecture):
    found = run(config, job="padded", **options)
    assert (found.agrees, found.embeddings.agrees, found.architecture) == (True, True, architecture)
    assert found.forward.rounds and found.train is found.decode is found.gradients is None


@pytest.mark.parametrize("unpad", [False, True])
@pytest.mark.parametrize("spoiled", ["pads", "tokens"])
def test_masked_positions_are_judged_unless_they_may_be_dropped(run, monkeypatch, unpad, spoiled):
    def spoil(model, args, inputs, output):
        output.last_hidden_state[inputs["attention_mask"] == (spoiled == "tokens")] = 0

    def kernelize(model, **options):
        assert options.get("unpad") is (unpad or None)
        model.register_forward_hook(spoil, with_kwargs=True)
        return model

    monkeypatch.setattr("polykernel.measure.compare.run.kernelize", kernelize)
    assert run(bert("Model"), job="padded", unpad=unpad).agrees == (unpad and spoiled == "pads")


def test_no_call_with_labels_has_its_logits_read(run, monkeypatch):
    def hide_logits(model, args, inputs, output):
        return SimpleNamespace(loss=output.loss) if "labels" in inputs else output

    def kernelize(model, **options):
        model.register_forward_hook(hide_logits, with_kwargs=True)
        return model

    monkeypatch.setattr("polykernel.measure.compare.run.kernelize", kernelize)
    assert run(llama(), job="padded").agrees


def test_the_optimizer_steps_and_leaves_the_weights_as_they_were(run, monkeypatch):
    step, unchanged = torch.optim.AdamW.step, []

    def watched(self):
        parameters = self.param_groups[0]["params"]
        assert all(parameter.grad is not None for parameter in parameters)
        before = [parameter.clone() for parameter in parameters]
        step(self)
        unchanged.append(all(map(torch.equal, before, parameters)))

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    found = run(llama(), job="padded", optimizer=True)
    assert all(unchanged) and len(unchanged) >= 2 * found.train.rounds


def test_an_encoder_decoder_gives_the_tokens_of_generate():
    config = bart(init_std=0.3, eos_token_id=None, forced_eos_token_id=None)
    model, prompt = random_model(config, CPU, torch.float32, Task.SEQ2SEQ).eval(), torch.arange(3, 8)[None]
    decoder = Decoder(Contender(model), prompt)
    for _ in range(3):
        decoder.step()
    expected = model.generate(prompt, do_sample=False, max_new_tokens=4)[:, 1:]
    assert torch.equal(torch.cat(decoder.tokens, dim=1), expected)


ROBERTA = transformers.RobertaConfig(**SHAPE, intermediate_size=96, max_position_embeddings=18)


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (bert(), {"job": "packed"}, "needs a causal LM"),
        (t5(), {"job": "packed"}, "needs a causal LM"),
        (transformers.BloomConfig(**SHAPE), {"job": "packed"}, "position_ids, which BloomForCausalLM"),
        (llama(), {"job": "padded", "batch": 1}, "--batch of at least 2"),
        (llama(), {"job": "padded", "lengths": (16, 16)}, "no padding"),
        (llama(), {"job": "packed", "lengths": (4, 32)}, "does not fit"),
        (llama(), {"lengths": (4, 8)}, "needs --job"),
        (bert(), {"tokens": 4}, "--tokens is for decoding"),
        (bert("Model"), {"optimizer": True}, "forward pass"),
        (bart(), {"embeddings": True}, "cannot be loaded alone"),
        (ROBERTA, {"length": 17}, "at most 16"),
        (llama(), {"job": "lora", "lengths": (4, 8)}, "in the lora job every row"),
        (bert("Model"), {"job": "lora"}, "lora is for training"),
        (transformers.OpenAIGPTConfig(**SHAPE), {"job": "lora"}, "checkpointing, which OpenAIGPT"),
        (llama(quantization_config={"quant_method": "gptq"}), {"job": "qlora"}, "this one is quantised"),
    ],
)
def test_a_job_that_makes_no_sense_is_refused(run, config, options, words):
    with pytest.raises(MeasureError, match=words):
        run(config, **options)


@pytest.mark.parametrize(
    ("config", "task", "task_type"),
    [
        (llama(), Task.CAUSAL_LM, "CAUSAL_LM"),
        (t5(), Task.SEQ2SEQ, "SEQ_2_SEQ_LM"),
        (bert(), Task.MASKED_LM, None),
        (bert(), Task.EMBEDDING, None),
        (bert(), Task.EMBEDDING, "FEATURE_EXTRACTION"),
    ],
)
@pytest.mark.slow
def test_a_lora_folder_is_its_base_with_the_saved_adapter(tmp_path, config, task, task_type):
    base = random_model(config, CPU, torch.float32, task)
    base.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    saved = peft.get_peft_model(base, peft.LoraConfig(task_type=task_type, init_lora_weights=False))
    saved.save_pretrained(folder := str(tmp_path / "lora"))

    def trained(model):
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    loaded = find_source(folder, False, False).load(CPU, torch.float32, silent)
    torch.testing.assert_close(trained(loaded), trained(saved))
    found = compare(folder, job="padded", length=16, tokens=3 if task.decodes else None, seconds=1e-3)
    assert (found.agrees, found.job.task, found.base_model) == (True, task.value, base.name_or_path)
    assert found.architecture == type(base).__name__


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("config", "job", "dtype"),
    [
        (llama(), "lora", "fp32"),
        (llama(), "lora", "bf16"),
        (llama(tie_word_embeddings=True), "qlora", "fp32"),
        (llama(attention_bias=True), "qlora", "bf16"),
        (transformers.GPT2Config(**SHAPE), "qlora", "bf16"),
        (bert(), "qlora", "fp32"),
        (bart(), "lora", "fp32"),  # Its layers' training flag also turns their dropout on.
    ],
)
@pytest.mark.slow
def test_the_lora_jobs_agree(run, config, job, dtype):
    found = run(config, job=job, dtype=dtype, optimizer=True)
    assert (found.agrees, found.job.name, found.job.real_share) == (True, job, 1)
    assert found.gradients.limit < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_qlora_is_set_up_as_users_do_it(dtype):
    base = random_model(llama(), CPU, dtype)
    model = quantized(base)
    assert weight_count(model) == weight_count(base)
    assert weight_bytes(model) > sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert torch.equal(model.lm_head.weight, base.lm_head.weight)
    layers = [module for module in model.modules() if isinstance(module, bitsandbytes.nn.Linear4bit)]
    assert len(layers) == 14
    settings = {(each.quant_state.quant_type, each.quant_state.nested, each.compute_dtype) for each in layers}
    assert settings == {("nf4", True, dtype)}

    adapters = [each for each in with_lora(model).parameters() if each.requires_grad]
    assert len(adapters) == 28
    assert all(each.dtype == torch.float32 and 16 in each.shape and each.any() for each in adapters)
    copied, exact = (
        each.model.layers[0].mlp.up_proj.base_layer
        for each in (copy_sharing_weights(model), fp32_copy(model))
    )
    assert copied.quant_state is layers[5].quant_state
    original = base.model.layers[0].mlp.up_proj.weight
    assert 0.05 < (exact.weight - original).norm() / original.norm() < 0.15
    assert not torch.equal(exact.weight, exact.weight.bfloat16().float())


@pytest.mark.parametrize(("dtype", "error"), [("fp32", 0.002), ("bf16", 0.1)])
@pytest.mark.parametrize("job", ["lora", "qlora"])
def test_wrong_gradients_of_the_adapters_disagree(run, monkeypatch, job, dtype, error):
    def spoiled(model, **options):
        model.get_base_model().model.norm.register_forward_pre_hook(
            lambda _, args: args[0] + error * (args[0] - args[0].detach())
        )
        return model

    monkeypatch.setattr("polykernel.measure.compare.run.kernelize", spoiled)
    found = run(llama(), job=job, dtype=dtype)
    assert (found.loss.agrees, found.gradients.agrees) == (True, False)


def test_the_check_runs_under_checkpointing():
    model = with_lora(random_model(llama(), CPU, torch.float32))
    other, calls = copy_sharing_weights(model), []

    def differ_when_recomputed(module, args):
        calls.append(torch.is_grad_enabled())
        return args[0] * (1.1 if calls.count(True) > 1 else 1.0)

    other.get_base_model().model.layers[0].mlp.register_forward_pre_hook(differ_when_recomputed)
    loss, gradients = check_training(model, other, causal_batch(torch.arange(16)[None]), torch.float32)
    assert (loss.agrees, gradients.agrees) == (True, False)


def test_half_precision_lora_trains_under_autocast_and_its_reference_does_not(
    run, monkeypatch, native_device
):
    forward, seen = modeling_llama.LlamaRotaryEmbedding.forward, set()

    def watched(self, x, *args, **options):
        if torch.is_grad_enabled():
            seen.add((x.dtype, torch.is_autocast_enabled(native_device.type)))
        return forward(self, x, *args, **options)

    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", watched)
    run(llama(), job="lora", dtype="bf16")
    assert seen == {(torch.bfloat16, True), (torch.float32, False)}
