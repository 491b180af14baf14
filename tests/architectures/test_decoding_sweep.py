"""`generate` on other architectures. `python -m architectures --decoding` runs it on all."""

import pytest

pytest.importorskip("transformers")

from architectures.cases import CASES
from architectures.decoding import examine_decoding

UNLIKE = [
    "gemma3_text",
    "gemma3n_text",
    "deepseek_v3",
    "qwen2_moe",
    "gpt_neox",
    "cohere2",
    "dory",
    "llava (ImageTextToText)",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", UNLIKE)
def test_greedy_tokens(native_device, name):
    result = examine_decoding(CASES[name], native_device)
    assert result.disagreements() == {} and result.is_captured, result
