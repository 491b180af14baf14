import json
import sys

import peft
import pytest
import transformers

from polykernel import ops

QUICK = ("--dtype", "fp32", "--batch", "1", "--length", "8", "--tokens", "3", "--seconds", "0.001")
LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 64,
}


def test_the_built_in_model_as_json(command, native_device):
    outcome = command("compare", "--json", "--device", native_device, *QUICK)
    found = json.loads(outcome.out)
    assert (outcome.status, found["format"], found["agrees"]) == (0, 1, True)
    assert set(found["backends"]) - {"torch"} == {"cpu" if native_device.type == "cpu" else "triton"}
    for phase in (found["train"], found["decode"]):
        assert phase["speedup"] == phase["results"]["polykernel"]["speedup"]
    assert found["decode"]["same_tokens"]
    assert (found["job"]["name"], found["job"]["real_share"]) == ("full", 1)
    assert "checking" in outcome.err


def test_saved_weights_in_an_awkward_folder(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    name = "my [/bold] :smile: model"
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA)).save_pretrained(
        name
    )
    (tmp_path / name / "generation_config.json").unlink()
    config = tmp_path / name / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    outcome = command("compare", name, *QUICK)
    assert outcome.status == 0
    assert f"{name}: LlamaForCausalLM" in outcome.out
    assert "random" not in outcome.out + outcome.err
    assert "Agrees with eager" in outcome.out


def test_disagreement_is_a_failure_and_still_valid_json(command, monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    monkeypatch.setattr(ops, "rms_norm", lambda x, *args, **options: x * float("nan"))
    outcome = command("compare", tmp_path, "--random-weights", *QUICK, "--output", tmp_path / "out.json")
    assert outcome.status == 1
    assert "DISAGREES" in outcome.out
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["agrees"], stored["loss"]["distance"]) == (False, None)


@pytest.mark.parametrize(
    ("config", "word"),
    [
        (None, "has no config.json"),
        ("{", "cannot read"),
        ("[]", "model_type"),
        ('{"model_type": "unheard-of"}', "unheard-of"),
        ('{"model_type": "whisper"}', "not a causal"),
        ('{"model_type": "vit"}', "not a causal"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "code of its own"),
        (json.dumps(LLAMA), "--random-weights"),
    ],
)
def test_a_folder_that_is_no_text_model_is_refused(command, tmp_path, config, word):
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    outcome = command("compare", tmp_path, *QUICK)
    assert outcome.is_refusal(word), outcome


def test_a_name_that_leads_nowhere_is_refused(command, monkeypatch, tmp_path):
    def unreachable(*args, **options):
        raise OSError("no such\nrepository")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", unreachable)
    assert command("compare", "nobody/nothing").is_refusal("Hub", "no such repository")
    assert command("compare", tmp_path / "gone").is_refusal("neither a folder")
    assert command("compare", __file__).is_refusal("is a file")


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("padded", "Job: padded (causal LM), 4 sequences of 2 to 8 tokens, 62% of the positions real"),
        ("packed", "Job: packed (causal LM), 8 documents of 2 to 6 tokens, 100% of the positions real"),
    ],
)
def test_the_output_names_the_job(command, tmp_path, job, words):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    outcome = command(
        "compare", tmp_path, "--random-weights", *QUICK, "--job", job, "--batch", 4, "--lengths", "2:8"
    )
    assert outcome.status == 0
    assert words in outcome.out
    assert f"in training on the {job} job" in outcome.out


@pytest.mark.parametrize("lengths", ["8", "8:4", "4-8", ":8", "1:8", "2:9000"])
def test_bad_lengths_are_refused(command, lengths):
    assert command("compare", "--job", "padded", "--lengths", lengths).is_refusal("--lengths")


def test_a_saved_encoder_without_its_padding(command, tmp_path):
    config = transformers.AutoConfig.for_model(**LLAMA | {"model_type": "bert"})
    transformers.BertModel(config).save_pretrained(tmp_path)
    options = "--job", "padded", "--unpad", "--length", 16, "--seconds", 0.001
    outcome = command("compare", tmp_path, *options, "--output", tmp_path / "out.json")
    assert outcome.status == 0
    assert "Job: padded (embedding, unpad=True)" in outcome.out
    assert "Forward pass, padded job: 4 x 16 tokens" in outcome.out
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["embeddings"]["agrees"], stored["train"], stored["decode"]) == (True, None, None)


@pytest.fixture
def adapter(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**LLAMA)).save_pretrained("my base")
    base = transformers.LlamaForCausalLM.from_pretrained("my base")
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained("my lora (é)")
    return tmp_path / "my lora (é)"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_adapter_as_windows_saves_it(command, adapter, encoding):
    config = adapter / "adapter_config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    outcome = command("compare", adapter.name, *QUICK)
    assert outcome.status == 0
    assert f"{adapter.name} on my base: LlamaForCausalLM" in outcome.out


def test_an_adapter_without_weights_needs_random_ones(command, adapter):
    (adapter / "adapter_model.safetensors").unlink()
    assert command("compare", adapter, *QUICK).is_refusal("no adapter_model.safetensors", "--random-weights")
    assert command("compare", adapter, "--random-weights", *QUICK).status == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"base_model_name_or_path": None}, ["names no base_model_name_or_path"]),
        ({"base_model_name_or_path": "/moved/base"}, ["/moved/base", "base_model_name_or_path"]),
        ({"peft_type": None}, ["names no peft_type"]),
        ({"peft_type": "UNHEARD_OF"}, ["peft rejects", "UNHEARD_OF"]),
        ({"task_type": "SEQ_CLS"}, ["SEQ_CLS", "my base"]),
        ({"target_modules": ["absent"]}, ["cannot put the adapter", "absent"]),
        ({"r": 3}, ["cannot put the adapter", "size mismatch"]),
    ],
)
def test_an_adapter_that_cannot_run_is_refused(command, adapter, change, words):
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    outcome = command("compare", adapter, *QUICK)
    assert outcome.status == 2
    assert all(word in outcome.err.splitlines()[-1] for word in words), outcome


def test_a_prompt_adapter_is_refused(command, tmp_path):
    peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4).save_pretrained(tmp_path)
    assert command("compare", tmp_path).is_refusal("PROMPT_TUNING", "adds tokens")


def test_an_adapter_gets_no_second_one(command, adapter):
    assert command("compare", adapter, "--job", "lora").is_refusal("give its base model")


def test_qlora_on_saved_weights(command, tmp_path):
    config = transformers.AutoConfig.for_model(**LLAMA)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    outcome = command("compare", tmp_path, "--job", "qlora", *QUICK)
    assert outcome.status == 0
    assert "in training on the qlora job" in outcome.out


@pytest.mark.parametrize(("job", "library"), [("lora", "peft"), ("qlora", "bitsandbytes")])
def test_the_lora_jobs_need_their_libraries(command, monkeypatch, job, library):
    monkeypatch.setitem(sys.modules, library, None)
    assert command("compare", "--job", job).is_refusal(f"pip install {library}")


def test_an_adapter_needs_peft(command, adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert command("compare", adapter).is_refusal("pip install peft")
