import json

import pytest

LARGE_LLAMA = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 32,
    "num_attention_heads": 64,
    "vocab_size": 128256,
}


def folder_with(config, tmp_path):
    (folder := tmp_path / "my [/bold] model").mkdir(parents=True)
    text = json.dumps(config, indent=2).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-8-sig"))
    return folder


def test_a_large_model_needs_no_weights_and_fits_one_screen(command, tmp_path, native_device):
    outcome = command("report", folder_with(LARGE_LLAMA, tmp_path), "--device", native_device)
    lines = outcome.out.splitlines()
    assert (outcome.status, len(lines) < 20) == (0, True)
    backend = "cpu" if native_device.type == "cpu" else "triton"
    rows = [line.split()[:5] for line in lines]
    assert ["replaced", "model.layers.0-31.mlp", "(32)", "gated_mlp", backend] in rows
    assert lines[-1] == "195 replaced, 0 skipped"


def test_an_encoder_as_json(command, tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "num_hidden_layers": 1}
    found = json.loads(command("report", folder_with(config, tmp_path), "--json").out)
    norms = [entry for entry in found["replaced"] if entry["kind"] == "layer_norm"]
    assert (found["architecture"], len(norms)) == ("BertForMaskedLM", 4)
    assert all("only for inputs of" in entry["reason"] and entry["calls"] == 0 for entry in norms)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "names no model_type"),
        ({"model_type": "unheard_of"}, "rejects"),
        ({**LARGE_LLAMA, "intermediate_size": -1}, "cannot build"),
    ],
)
def test_refusals(command, tmp_path, config, words):
    assert command("report", folder_with(config, tmp_path)).is_refusal(words)
