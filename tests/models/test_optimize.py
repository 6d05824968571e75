"""`sprat.optimize` changes how fast a model runs, and nothing else."""

import copy
import gc
import io
import logging
import threading
import weakref

import pytest
import torch
import transformers

import sprat
from sprat.cli.measures import size_in_bytes
from sprat.decoding import steps
from sprat.nn.merged import MergedLinear
from support import logits_of, options_of, tiny_llama
from tiny_models import tiny_mixture, tiny_model

PROMPTS = torch.tensor([[0, 0, 5, 6, 7], [3, 9, 2, 8, 4]])


def pair(model, format="w4a16", **options):
    """The model quantized, and an optimized copy of that."""
    sprat.quantize(model, **options_of(format), **options)
    return model, sprat.optimize(copy.deepcopy(model))


def llama_pair(format="w4a16", **options):
    model = tiny_llama(torch.float32, head_dim=16, attention_bias=True, mlp_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return pair(model, format, **options)


def launches(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits_of(model)
    return sum(event.name == "sprat::linear" for event in profile.events())


@pytest.mark.formats("w4a16", "w8a8", "fp8-block", "w8a16-2:4", "nvfp4a16")
def test_a_block_takes_four_launches_and_gives_the_same_logits(format):
    plain, fast = llama_pair(format)
    assert (launches(plain), launches(fast)) == (14, 8)
    torch.testing.assert_close(logits_of(fast), logits_of(plain))
    assert size_in_bytes(fast) <= size_in_bytes(plain)
    assert fast.num_parameters() == plain.num_parameters()


def test_it_saves_the_same_checkpoint(tmp_path):
    saved = []
    for name, model in zip("ab", llama_pair(), strict=True):
        sprat.save(model, tmp_path / name)
        saved.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert saved[0] == saved[1]


def test_each_layer_still_works_alone():
    plain, fast = llama_pair()
    x = torch.randn(3, 48)
    for name, layer in fast.named_modules():
        if isinstance(layer, MergedLinear):
            alone = plain.get_submodule(name)
            assert torch.equal(layer.dequantize(), alone.dequantize())
            assert torch.equal(layer(x.add_(1)), alone(x))


def test_copies_moves_and_new_weights():
    plain, fast = llama_pair()
    torch.save(fast, file := io.BytesIO())
    file.seek(0)
    for copied in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
        torch.testing.assert_close(logits_of(copied), logits_of(plain))
        assert launches(sprat.optimize(copied)) == 8
        assert copied.model.layers[0].mlp.up_proj._merger.alternates  # So its gate is fused.
    other, layer = llama_pair()[0], fast.model.layers[0].mlp.up_proj
    address = layer._packed.data_ptr()
    fast.to("cpu").load_state_dict(other.state_dict())
    torch.testing.assert_close(logits_of(fast), logits_of(other))
    assert launches(fast) == 8 and layer._packed.data_ptr() == address
    assert type(layer.to("meta")) is sprat.Linear


def test_merged_weights_are_freed_with_their_layers():
    _, fast = llama_pair()
    packed = weakref.ref(fast.model.layers[0].self_attn.q_proj._packed)
    fast.dequantize()
    gc.collect()
    assert packed() is None and not any("forward" in vars(m) for m in fast.modules())


def test_a_hook_may_belong_to_no_module():
    plain, fast = llama_pair()
    calls = []

    def hook(*_):
        calls.append(1)

    hook.__module__ = None
    fast.model.layers[0].mlp.up_proj.register_forward_hook(hook)
    torch.testing.assert_close(logits_of(fast), logits_of(plain))
    assert calls == [1]


def test_hooks_and_gradients_are_kept():
    found = []
    for model in llama_pair():
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, x, y: 2 * y)
        bias = model.model.layers[1].mlp.gate_proj.bias.requires_grad_()
        logits = model(PROMPTS).logits
        inputs = (bias, model.get_input_embeddings().weight)
        found.append([logits_of(model), *torch.autograd.grad(logits.square().sum(), inputs)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_adapters_can_be_added_and_merged_afterwards():
    peft, found = pytest.importorskip("peft"), []
    for model in llama_pair():
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        found.append([logits_of(adapted), logits_of(adapted.merge_and_unload())])
        found[-1].append(logits_of(model.dequantize()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_an_mlp_that_does_more_is_merged_but_not_fused():
    class Halved(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x) / 2) * self.up_proj(x))

    model = tiny_llama(torch.float32, head_dim=16)
    model.model.layers[0].mlp.__class__ = Halved
    plain, fast = pair(model)
    assert launches(fast) == 8
    torch.testing.assert_close(logits_of(fast), logits_of(plain))


def test_layers_of_different_formats_stay_apart():
    model = tiny_llama(torch.float32, head_dim=16)
    sprat.quantize(model, format={"*": "w4a16", "v_proj": "w8a16"})
    assert launches(sprat.optimize(model)) == 12


class Replayer:
    """In place of a CUDA graph. It calls the function again, with the same tensors."""

    def __init__(self, device):
        self.device, self.replays = device, 0

    def try_out(self, function):
        return function(), True

    def record(self, function):
        def replay():
            self.replays += 1
            return function()

        return replay


@pytest.fixture
def device(monkeypatch, caplog):
    """Without a GPU, all but the graph and the compiler's code generation still runs."""
    caplog.set_level(logging.INFO, "sprat")
    monkeypatch.setattr("sprat.decoding.cache._SPARE_TOKENS", 8)
    if torch.cuda.is_available():
        yield "cuda"
        return
    monkeypatch.setattr(steps, "Recorder", Replayer)
    monkeypatch.setattr(steps, "_has_graphs", lambda _: True)
    with torch.compiler.set_stance(force_backend="eager"):
        yield "cpu"


def on(device, model):
    """In float16 on a GPU, which has no kernels for float32."""
    dtype = torch.float16 if device == "cuda" else torch.float32
    return pair(model.to(device, dtype))


def generate(model, tokens=12, **settings):
    prompts = PROMPTS.to(model.device)
    torch.manual_seed(0)
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(prompts, attention_mask=prompts != 0, **lengths | outputs | settings)


def forced_to(sequences):
    """So that a near-tie cannot part two runs."""
    return {"prefix_allowed_tokens_fn": lambda row, ids: [int(sequences[row, len(ids)])]}


def assert_alike(found, expected):
    tolerance = 2e-2 if found.sequences.is_cuda else 1e-4
    pairs = zip(found.past_key_values.layers, expected.past_key_values.layers, strict=True)
    for ours, theirs in [(found.logits, expected.logits), *((a.keys, b.keys) for a, b in pairs)]:
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


MODELS = {
    "llama": lambda: tiny_llama(head_dim=16),
    "sliding": lambda: tiny_model("causal", "mistral", sliding_window=4),
    "experts": lambda: tiny_mixture("qwen3_moe"),
    "eager attention": lambda: tiny_mixture("gpt_oss"),
}


@pytest.mark.compile
@pytest.mark.parametrize("kind", MODELS)
def test_generate_gives_the_same_logits_and_cache(device, kind, caplog):
    plain, fast = on(device, MODELS[kind]())
    tokens = 70 if kind == "llama" else 12  # The cache has to grow once.
    expected, calls = generate(plain, tokens), []
    inner = fast.model.forward
    fast.model.forward = lambda *args, **kwargs: calls.append(0) or inner(*args, **kwargs)
    assert_alike(generate(fast, tokens, **forced_to(expected.sequences)), expected)
    assert [record.message for record in caplog.records if record.name == "sprat"] == []
    replays = getattr(steps._resources[fast].recorder, "replays", tokens - len(calls))
    assert replays >= tokens - 8
    assert "forward" not in vars(fast)


@pytest.mark.compile
def test_sampling_stopping_streaming_beams_and_going_on(device):
    class Streamer(list):
        put, end = list.append, lambda self: None

    plain, fast = on(device, tiny_llama(head_dim=16))
    greedy = generate(plain).sequences
    stop = {"min_new_tokens": 0, "eos_token_id": greedy[:, 9].tolist()}
    for settings in ({"do_sample": True, "top_k": 4}, stop, {"num_beams": 2}):
        found, expected = (generate(model, **settings).sequences for model in (fast, plain))
        assert found.shape == expected.shape
        assert found.is_cuda or torch.equal(found, expected)
    first = generate(fast, 6, streamer=(streamed := Streamer()), **forced_to(greedy))
    assert torch.equal(torch.column_stack(streamed), greedy[:, :11].cpu())
    go_on = {"attention_mask": torch.cat([PROMPTS != 0, torch.ones(2, 6)], 1).to(device).long()}
    go_on |= {"past_key_values": first.past_key_values, "max_new_tokens": 6, "min_new_tokens": 6}
    go_on |= {"return_dict_in_generate": True, "output_logits": True, **forced_to(greedy)}
    second = fast.generate(first.sequences, **go_on)
    second.logits = first.logits + second.logits
    assert_alike(second, generate(plain))


@pytest.mark.compile
def test_threads_can_generate_at_once(device):
    plain, fast = on(device, tiny_llama(head_dim=16))
    expected, found = generate(plain), []
    generate(fast)
    work = lambda: found.append(generate(fast, **forced_to(expected.sequences)))  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(2)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert len(found) == 2
    for result in found:
        assert_alike(result, expected)


def test_a_hook_is_called_for_every_token(device, caplog):
    fast, calls = on(device, tiny_llama(head_dim=16))[1], []
    fast.model.norm.register_forward_hook(lambda *_: calls.append(0))
    generate(fast)
    assert len(calls) == 12 and "has hooks" in caplog.text


def test_recurrent_state_is_given_as_the_cause_of_having_no_graph(device, caplog):
    generate(on(device, tiny_model("causal", "bamba"))[1], 3)
    assert caplog.text.count("without a CUDA graph") == 1
