"""How long `kernelize` takes on Llama 3 8B, with nothing cached."""

import pytest

SCRIPT = """
import time, torch, transformers, polykernel
config = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_key_value_heads=8
)
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(config)
start = time.process_time()
polykernel.kernelize(model)
seconds = time.process_time() - start
print(seconds, model.num_parameters(), len(polykernel.report(model).replaced))
"""


def test_under_two_seconds(run_python):
    pytest.importorskip("transformers")
    done = run_python(SCRIPT)
    assert done.returncode == 0, done.stderr
    seconds, parameters, replaced = map(float, done.stdout.split())
    assert parameters > 8e9 and replaced >= 32 * 5
    assert seconds < 2  # Of the processor's time, which other tests running beside this one do not add to.
