"""`generate` on a kernelized model, against the untouched one's."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from layers.batches import counts, entry, reasons
from layers.generating import (
    NEW,
    assert_agree,
    assert_same,
    cache_of,
    generated,
    programs,
    prompt,
    twins,
)
from torch import nn

import polykernel
from polykernel.layers.decode import cache, runner
from polykernel.layers.stack.purity import Trace
from support.graphs import decoding_on, only_in_graphs

transformers = pytest.importorskip("transformers")


def test_most_steps_skip_the_making_of_their_inputs(place, monkeypatch):
    assert_agree(models := twins(place))
    launches, launch = [], runner.Runner.launch
    monkeypatch.setattr(runner.Runner, "launch", lambda *args: launches.append(1) or launch(*args))
    assert_agree(models)
    assert len(launches) == 2  # The first step, and the one at which the cache grows.


def test_the_kernels_of_every_backend(device, monkeypatch):
    monkeypatch.setattr(Trace, "_note", lambda *_: None)  # Triton's interpreter runs NumPy.
    with decoding_on(device):
        models = twins(device, "qwen3", layers=1)
        assert_agree(models, rows=1, max_new_tokens=17, output_scores=False)
    assert counts(models[0], "decoding") == (1, 0)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("gpt_oss", {"sliding_window": 5, "num_local_experts": 4}), ("gptj", {"rotary_dim": 4}), ("gpt2", {})],
)
def test_a_models_own_attention_and_layers(place, model_type, options):
    assert_agree(models := twins(place, model_type, **options))
    assert_agree(models, length=20)
    assert counts(models[0], "decoding") == (2, 0), entry(models[0], "decoding")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("qwen3", {}), ("gpt2", {"pad_token_id": None}), ("mistral", {"sliding_window": 70})],
)
@only_in_graphs
def test_short_prompts_of_any_length_share_a_graph(place, model_type, options):
    models = twins(place, model_type, **options)
    for length in (5, 9, 7):
        assert_agree(models, rows=1, length=length)
    before = counts(models[0], "activation")
    for length in (2, 63, 20):
        assert_agree(models, rows=1, length=length)
    assert counts(models[0], "activation") == before  # No layer's Python has run.
    for model in models:
        model.get_output_embeddings().weight.data.neg_()
        first_layer(model).mlp.register_forward_hook(lambda _, __, output: 3 * output)
    assert_agree(models, rows=1)


def test_a_window_by_the_keys_shape_is_refused(place):
    """It is right for as long as the cache is within the window."""
    models = twins(place, "gpt_neo", attention_types=[[["global", "local"], 1]], window_size=64)
    assert_agree(models, max_new_tokens=70)
    assert "size of its cache" in reasons(models[0], "decoding")


SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}


def test_a_seed_draws_the_untouched_models_tokens(place):
    after = []
    for model in (models := twins(place)):
        for _ in range(2):
            after.append(
                (
                    generated(model, do_sample=True, eos_token_id=[5, 9], min_new_tokens=4, **SAMPLING),
                    torch.rand(2, device=place),
                )
            )
    for output, numbers in after[:2]:
        assert_same(output, after[2][0])
        assert numbers.equal(after[2][1])
    assert counts(models[0], "decoding") == (2, 0)


def test_the_users_callbacks_see_what_they_would_have(place):
    def run(model):
        seen = []

        class Streamer:
            put, end = (lambda _, tokens: seen.append(tokens)), lambda _: seen.append(torch.zeros(0))

        def process(ids, scores):
            seen.append((ids.clone(), scores.clone()))
            return scores.roll(len(seen), 1)

        def stop(ids, scores):
            seen.append((ids.clone(), scores[-1]))
            return torch.tensor([ids.shape[1] > 12, ids.shape[1] > 20], device=ids.device)

        return generated(
            model, logits_processor=[process], stopping_criteria=[stop], streamer=Streamer()
        ), seen

    (ours, saw), (theirs, expected) = map(run, models := twins(place))
    assert_same(ours, theirs)
    torch.testing.assert_close(saw, expected, rtol=1e-3, atol=2e-4)
    assert counts(models[0], "decoding") == (1, 0)


@pytest.mark.parametrize("window", [None, 5])
def test_a_passed_in_cache_goes_on_even_after_an_error(place, window):
    def decode(tokens):
        if len(tokens) == 16:
            raise KeyboardInterrupt
        return ""

    found = []
    for model in (models := twins(place, "mistral", sliding_window=window)):
        first = generated(model, rows=1)
        name, held = (
            next(name for name, x in first.items() if x is cache_of(first)),
            transformers.DynamicCache(config=model.config),
        )
        with pytest.raises(KeyboardInterrupt):
            generated(
                model,
                rows=1,
                streamer=transformers.TextStreamer(SimpleNamespace(decode=decode)),
                return_dict_in_generate=False,
                **{name: held},
            )
        mask = nn.functional.pad(prompt(place, 1)["attention_mask"], (0, 10), value=1)
        found.append(generated(model, input_ids=first.sequences[:, :17], attention_mask=mask, **{name: held}))
        assert cache_of(found[-1]) is held and pickle.loads(pickle.dumps(held)).get_seq_length() == 16 + NEW
    assert_same(*found)
    assert counts(models[0], "decoding") == (3, 0)


def test_a_callback_may_read_a_passed_in_cache(place):
    (model, _), lengths = twins(place), []
    name = next(name for name, x in generated(model).items() if isinstance(x, transformers.Cache))
    held = transformers.DynamicCache()
    generated(
        model,
        logits_processor=[lambda _, x: lengths.append(held.layers[0].keys.shape[2]) or x],
        **{name: held},
    )
    assert lengths == [*range(7, 7 + NEW)] and "could read the cache" in reasons(model, "decoding")


def test_a_criterion_may_edit_the_last_token(place):
    def edit(ids, _):
        ids[:, -1] = ids[:, -1] if ids.shape[1] % 3 else 5
        return torch.zeros_like(ids[:, 0], dtype=torch.bool)

    assert_agree(models := twins(place), stopping_criteria=[edit], tokenizer=object())
    assert counts(models[0], "decoding") == (1, 0)


def test_a_call_that_goes_on_beyond_its_length(place):
    class Later(transformers.MaxLengthCriteria):
        def __call__(self, ids, *args, **kwargs):
            return super().__call__(ids[:, :-30], *args, **kwargs)

    assert_agree(models := twins(place), stopping_criteria=[Later(25)])
    assert counts(models[0], "decoding") == (1, 0)


def test_inputs_of_the_users_own_making(place):
    for model in (models := twins(place)):

        @wraps(model.prepare_inputs_for_generation)
        def prepare(*args, theirs=model.prepare_inputs_for_generation, **kwargs):
            return (inputs := theirs(*args, **kwargs)) | {"position_ids": 2 * inputs["position_ids"]}

        model.prepare_inputs_for_generation = prepare
    assert_agree(models)


@pytest.mark.parametrize("first", [0, 40])
def test_no_step_runs_past_the_last_position(place, first):
    models, positions = (
        twins(place, "gpt2", n_positions=first + 24),
        torch.arange(7, device=place).expand(2, 7),
    )
    stop = [lambda ids, _: torch.full((len(ids),), ids.shape[1] == 25, device=ids.device)]
    assert_agree(models, max_new_tokens=100, stopping_criteria=stop, position_ids=first + positions)
    assert counts(models[0], "decoding") == (1, 0), reasons(models[0], "decoding")


def first_layer(model):
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList))[0]


def train_a_step(model):
    tokens = prompt(model.device)["input_ids"]
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.5).step()


def switch_adapter(model):
    torch.manual_seed(1)
    model.add_adapter("other", model.peft_config["default"])
    model.set_adapter("other")
    model.eval()


CHANGES = {
    "an optimizer step": train_a_step,
    "load_state_dict": lambda model: model.load_state_dict(
        {name: 1.1 * x for name, x in model.state_dict().items()}
    ),
    "assigned weights": lambda model: model.load_state_dict(
        {name: 1.1 * x for name, x in model.state_dict().items()}, assign=True
    ),
    "to": lambda model: model.half().float(),
    "another adapter": switch_adapter,
    "no adapter": lambda model: model.base_model.disable_adapter_layers(),
    "a hook": lambda model: first_layer(model).mlp.register_forward_hook(lambda _, __, output: 3 * output),
    "a setting": lambda model: setattr(first_layer(model).self_attn, "scaling", 3.0),
    "other strides": lambda model: setattr(
        (weight := first_layer(model).self_attn.o_proj.base_layer.weight), "data", weight.data.T
    ),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_takes_effect(place, change):
    before = generated((models := twins(place, lora=True))[0])
    for model in models:
        CHANGES[change](model)
    assert_same(after := generated(models[0]), generated(models[1]))
    assert not after.scores[-1].equal(before.scores[-1])
    assert counts(models[0], "decoding") == ((1, 1) if change == "a hook" else (2, 0)), entry(
        models[0], "decoding"
    )


@pytest.mark.parametrize("change", ["assigned weights", "no adapter", "a hook"])
def test_a_change_by_a_callback_takes_effect(place, change):
    def run(model):
        def process(ids, scores):
            if ids.shape[1] == 14:
                CHANGES[change](model)
            return scores

        return generated(model, logits_processor=[process])

    assert_same(*map(run, models := twins(place, lora=True)))
    assert "changed during the call" in reasons(models[0], "decoding")


@pytest.mark.parametrize(
    "names",
    [{}, {"__name__": "kernels", "__file__": "kernels.py"}, {"__name__": "trace", "__file__": "trace.py"}],
)
def test_a_hook_is_the_users_under_any_name(place, names):
    model, _ = twins(place)
    first_layer(model).register_forward_hook(eval("lambda *_: None", dict(names)))
    generated(model)
    assert "it runs code of" in reasons(model, "decoding")


def test_a_removed_layer_goes(place):
    generated(model := twins(place)[0])
    weight = weakref.ref(model.model.layers[1].mlp.up_proj.weight)
    del model.model.layers[1]
    assert weight() is None


def test_a_hook_runs_once_for_each_token(place):
    (model, _), calls = twins(place), []
    first_layer(model).register_forward_hook(lambda *_: calls.append(1))
    generated(model)
    assert len(calls) == NEW and "it runs code of" in reasons(model, "decoding")


def test_a_patched_function_takes_effect(place, monkeypatch):
    assert_agree(models := twins(place))
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)
    )
    assert_agree(models)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2, "rows": 1}, "assisted"),
        ({"use_cache": False}, "DynamicCache"),
        ({"cache_implementation": "static", "disable_compile": True}, "DynamicCache"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"max_new_tokens": 3}, "too short"),
    ],
)
def test_other_calls_run_as_ever(place, options, reason):
    model, eager = twins(place)
    assert generated(model, **options).sequences.equal(generated(eager, **options).sequences)
    assert counts(model, "decoding") == (0, 1) and reason in reasons(model, "decoding")


def with_static_cache(model, **options):
    return generated(
        model, cache_implementation="static", return_dict_in_generate=False, output_scores=False, **options
    )


def test_a_static_cache_that_nobody_sees_needs_no_compiler(place):
    model, eager = twins(place, "mistral", sliding_window=5)
    for length in (7, 12):
        assert with_static_cache(model, length=length).equal(generated(eager, length=length).sequences)
    assert counts(model, "decoding") == (2, 0) and len(programs(model)) == 1


def test_what_cannot_be_captured_gets_its_static_cache_next_time(place):
    model, eager = twins(place, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    for _ in range(2):
        assert with_static_cache(model, disable_compile=True).equal(generated(eager).sequences)
    assert counts(model, "decoding") == (0, 2) and "DynamicCache" in reasons(model, "decoding")


def test_a_passing_hook_does_not_leave_later_calls_to_the_compiler(place):
    model, _ = twins(place)
    with model.lm_head.register_forward_hook(lambda *_: None):
        with_static_cache(model)
    with_static_cache(model)
    assert counts(model, "decoding") == (1, 1)


def test_a_compiled_step_gives_its_hidden_states(place):
    (config := transformers.CompileConfig(backend="eager", mode=None))._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": 3}
    ours, theirs = (generated(each, output_hidden_states=True, **options) for each in twins(place, layers=1))
    torch.testing.assert_close(ours.hidden_states[1:], theirs.hidden_states[1:], rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.slow
def test_the_compiler_gets_the_models_own_step_unless_that_would_show(place, has_hook):
    (model, eager), graphs = twins(place), []
    if has_hook:
        model.lm_head.register_forward_hook(lambda *_: None)
    config = transformers.CompileConfig(
        backend=lambda graph, _: graphs.append(graph.code) or graph, mode=None
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    for _ in range(2):
        assert with_static_cache(model, compile_config=config).equal(generated(eager).sequences)
        for each in (model, eager):
            each.lm_head.weight.data.neg_()
    assert len(graphs) == 1 and ("polykernel" in graphs[0]) == has_hook
    for each in (model, eager):
        each.model.norm.variance_epsilon = 0.5
    assert with_static_cache(model, compile_config=config).equal(generated(eager).sequences)


def test_what_a_compiled_step_sets_reaches_the_model(place):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    models = twins(place, layers=1, rope_parameters=rope, max_position_embeddings=22)
    (config := transformers.CompileConfig(backend="eager", mode=None))._compile_all_devices = True
    assert torch.equal(*(with_static_cache(each, compile_config=config) for each in models))
    assert [int(each.model.rotary_emb.max_seq_len_cached) for each in models] == [24, 24]


def test_a_cache_of_another_kind_runs_as_ever(place):
    model, eager = twins(place, "minimax")
    assert generated(model, rows=1).sequences.equal(generated(eager, rows=1).sequences)
    assert counts(model, "decoding") == (0, 1) and "its cache" in reasons(model, "decoding")


def test_dropout_draws_as_ever(place):
    models = [each.train() for each in twins(place, attention_dropout=0.5)]
    assert_agree(models)
    assert "random numbers" in reasons(models[0], "decoding")


def test_inference_mode_and_autocast(place):
    model, eager = twins(place)
    with torch.inference_mode():
        generated(model)
    assert_agree((model, eager))
    with torch.autocast(place.type, torch.bfloat16):
        generated(model)
        with torch.no_grad():
            model.lm_head.weight.neg_()
        torch.clear_autocast_cache()
        output = generated(model)
    assert counts(model, "decoding") == (4, 0), entry(model, "decoding")
    with torch.no_grad():
        exact = -eager(output.sequences[:1, :-1]).logits[0, -NEW:]
    assert (torch.stack(output.scores)[:, 0] - exact).norm() < 0.05 * exact.norm()


def test_two_threads_at_once(place):
    (model, eager), barrier, found = twins(place), threading.Barrier(2, timeout=60), {}
    generated(model)

    def together(ids, scores):
        barrier.wait()
        torch.rand(1, device=place)  # As sampling does, while the other thread captures.
        return scores

    def run(length):
        found[length] = generated(model, length=length, logits_processor=[together])

    threads = [threading.Thread(target=run, args=(length,)) for length in (5, 21)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    for length in (5, 21):
        assert_same(found[length], generated(eager, length=length))
    assert counts(model, "decoding") == (3, 0)


def test_the_cache_grows_with_the_text_and_is_given_back(place, monkeypatch):
    (model, _), made, allocate = twins(place), [], cache.StaticCache.allocate

    def noting(self, *args):
        pair = allocate(self, *args)
        made.append((pair[0].shape[2], weakref.ref(pair[0])))
        return pair

    monkeypatch.setattr(cache.StaticCache, "allocate", noting)
    monkeypatch.setattr(runner, "_KEPT_BYTES", 0)
    stop = [lambda ids, _: torch.full((len(ids),), ids.shape[1] == 30, device=ids.device)]
    gc.disable()
    try:
        generated(model, max_new_tokens=10**6, stopping_criteria=stop, return_dict_in_generate=False)
        assert max(size for size, _ in made) <= 48 and not any(tensor() is not None for _, tensor in made)
        weight = weakref.ref(first_layer(model).mlp.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_graphs_and_caches_go_when_the_weights_leave(place):
    generated(model := twins(place)[0])
    ((_, kept),) = model._polykernel.resources["decoding"]._idle
    kept = weakref.ref(kept)
    model.to("meta")
    assert kept() is None


def test_it_goes_on_without_a_graph_when_memory_runs_out(place, monkeypatch):
    assert_agree(models := twins(place))
    allocate = cache.StaticCache.allocate

    def failing(self, index, capacity, fill):
        if index == 1 and capacity > 16:
            raise torch.OutOfMemoryError
        return allocate(self, index, capacity, fill)

    monkeypatch.setattr(cache.StaticCache, "allocate", failing)
    assert_agree(models)
    assert_agree(models, length=20)
    assert entry(models[0], "decoding").fallbacks == {"the device's memory was too full": 2}


def test_copies_and_restore(place, monkeypatch):
    assert_agree(models := twins(place))
    assert [*inspect.signature(models[0].generate).parameters] == [
        *inspect.signature(models[1].generate).parameters
    ]
    for other in (copy.deepcopy(models[0]), pickle.loads(pickle.dumps(models[0]))):
        assert_agree((other, models[1]))
        assert counts(other, "decoding") == (1, 0)
    monkeypatch.setenv("POLYKERNEL_CUDA_GRAPHS", "0")
    assert_agree(models)
    assert counts(models[0], "decoding") == (1, 0)
    assert "generate" not in vars(polykernel.restore(models[0]))


@pytest.mark.filterwarnings("ignore:.*(prototype|torch.jit.script)")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.eye(3).to_sparse(), "cannot be watched"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "cannot be watched"),
        (lambda: nn.Parameter(torch.eye(3).to_sparse()), "cannot be watched"),
        (lambda: (loop := []).append(loop) or loop, "cannot be watched"),
        (lambda: torch.jit.script(nn.Linear(2, 2)), "compiled"),
    ],
)
def test_an_attribute_that_cannot_be_watched(place, make, reason):
    assert_agree(models := twins(place, layers=1))
    with place:  # A model's first parameter tells its device.
        models[0].extra = make()
    assert_agree(models)
    assert counts(models[0], "decoding") == (1, 1) and reason in reasons(models[0], "decoding")
