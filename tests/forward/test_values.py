"""What a capture stores, against a transformers forward that shares no code with it."""

import gc
import json

import pytest
import torch
import transformers

import speccache
from speccache import Dataset
from speccache.capturing.hidden import default_layers
from speccache.testing import check_producer
from speccache_forward import make_producer
from speccache_forward.runner import Runner
from tests.support.caches import files_of, same_bits
from tests.support.models import (
    ARCHITECTURES,
    LAYERS,
    conversations,
    load_model,
    make_tokenizer,
    save_model,
    save_rows,
)
from tests.support.ranks import capture_on_ranks

CASES = [(name, torch.bfloat16) for name in ARCHITECTURES]
CASES += [
    ("llama", torch.float16),
    ("llama", torch.float32),
    ("gpt2", torch.float32),
    ("gemma2", torch.float32),
]


def assert_equals_the_forward(cache, model, layers):
    dataset = Dataset(cache)
    assert len(dataset) > 0 and speccache.validate(cache).valid
    for sample in dataset:
        with torch.no_grad():
            output = model(sample["input_ids"][None], output_hidden_states=True)
        # transformers counts from the embedding, and its last entry is after the norm.
        states = [
            (state.mean(2) if state.ndim == 4 else state)[0] for state in output.hidden_states
        ]
        assert same_bits(sample["aux_hidden"], torch.stack([states[n + 1] for n in layers], 1))
        assert same_bits(sample["last_hidden"], states[-1])
        assert same_bits(dataset.logits(sample["last_hidden"]), output.logits[0])


@pytest.mark.parametrize(("model_type", "dtype"), CASES)
def test_states_and_logits_equal_the_models_own(tmp_path, data, model_type, dtype):
    folder = save_model(tmp_path / "model", model_type, dtype)
    options = {"model": folder, "data": data, "layers": "2,-1,0", "limit": 3, "device": "cpu"}
    speccache.capture(out=tmp_path / "all", fields="aux,last,prenorm", **options)
    assert_equals_the_forward(tmp_path / "all", load_model(folder), [2, -1, 0])

    speccache.capture(out=tmp_path / "before", fields="aux,prenorm", **options)
    stored, derived = Dataset(tmp_path / "all")[0], Dataset(tmp_path / "before")[0]
    assert same_bits(derived["last_hidden"], stored["last_hidden"])
    assert not torch.allclose(stored["last_hidden_prenorm"], stored["last_hidden"], atol=0.1)
    streams = Dataset(tmp_path / "all").manifest.field("aux_hidden").attributes
    assert streams == ({"streams": 4, "reduction": "mean"} if model_type == "deepseek_v4" else {})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model_by_its_hub_name(tmp_path, name):
    rows = (
        conversations(3) if "Smol" in name else [{"text": "A draft guesses, and a target checks."}]
    )
    data = save_rows(tmp_path / "rows.jsonl", rows)
    speccache.capture(model=name, data=data, out=tmp_path / "cache", layers=[1, 4], device="cpu")
    assert_equals_the_forward(tmp_path / "cache", load_model(name), [1, 4])


def test_the_text_part_of_a_multimodal_model(tmp_path, data):
    text = {
        "vocab_size": 272,
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "intermediate_size": 48,
        "head_dim": 8,
    }
    # The vision tower is as deep as the decoder, so its layers could be mistaken for those.
    vision = {
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "intermediate_size": 16,
    }
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32})
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.language_model.norm.weight)
    model.bfloat16().save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    speccache.capture(
        model=tmp_path / "model",
        data=data,
        out=tmp_path / "cache",
        layers=[1],
        limit=2,
        device="cpu",
    )
    assert_equals_the_forward(tmp_path / "cache", load_model(tmp_path / "model"), [1])
    job = {"model": tmp_path / "model", "data": data, "layers": [1], "limit": 2, "device": "cpu"}
    speccache.capture(out=tmp_path / "streamed", stream_layers=True, **job)
    assert capture_on_ranks(2, out=tmp_path / "sharded", fsdp=2, **job) == ["done"] * 2
    assert (
        files_of(tmp_path / "streamed")
        == files_of(tmp_path / "sharded")
        == files_of(tmp_path / "cache")
    )


def test_the_last_layer_is_before_the_norm_and_final_is_after_it(tmp_path, model, data):
    speccache.capture(
        model=model,
        data=data,
        out=tmp_path,
        layers=[LAYERS - 1, "final"],
        fields="aux",
        device="cpu",
    )
    sample = Dataset(tmp_path)[0]
    before, after = sample["aux_hidden"].unbind(1)
    assert same_bits(after, sample["last_hidden"])
    assert same_bits(load_model(model).model.norm(before).detach(), after)
    assert not torch.equal(before, after)


def test_tokens_mask_and_the_targets_files(tmp_path, model, data):
    speccache.capture(model=model, data=data, out=tmp_path)
    dataset, tokenizer, target = Dataset(tmp_path), make_tokenizer(), load_model(model)
    for sample, row in zip(dataset, conversations(12), strict=True):
        question, answer = (message["content"] for message in row["messages"])
        assert (
            tokenizer.decode(sample["input_ids"])
            == f"<user>{question}<end><assistant>{answer}<end>"
        )
        assert tokenizer.decode(sample["input_ids"][sample["loss_mask"]]) == f"{answer}<end>"
    assert torch.equal(dataset.head.embedding, target.model.embed_tokens.weight)
    assert torch.equal(dataset.head.weight, target.lm_head.weight)
    assert torch.equal(dataset.head.norm_weight, target.model.norm.weight)
    assert dataset.target_config["intermediate_size"] == 48
    assert json.loads(dataset.tokenizer_json)["model"]["vocab"] == tokenizer.get_vocab()
    assert (dataset.manifest.tokenizer.size, dataset.manifest.head.num_logits) == (260, 272)


def test_another_dtype_is_the_forwards_dtype(tmp_path, model, data):
    speccache.capture(
        model=model, data=data, out=tmp_path, dtype="fp32", layers=[1], limit=2, device="cpu"
    )
    assert_equals_the_forward(tmp_path, load_model(model, torch.float32), [1])


@pytest.mark.parametrize(
    ("model_type", "stream_layers"), [("llama", False), ("llama", True), ("qwen3_moe", False)]
)
def test_a_shared_prefix_is_computed_once_and_keeps_its_bits(
    tmp_path, monkeypatch, model_type, stream_layers
):
    system = list(range(3, 23))
    # Those that share are of one length, since on some CPUs attention's rounding depends on it.
    samples = [[*system, 5, 6, 7], [9, *system], [*system, 5, 8, 4], [*system[:9], *range(30, 44)]]
    samples.append(samples[0])
    data = [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in samples]
    folder, final_state, rows = save_model(tmp_path / "model", model_type), Runner.final_state, []

    def counting(runner, **inputs):
        rows.append(inputs["input_ids"].numel())
        return final_state(runner, **inputs)

    monkeypatch.setattr(Runner, "final_state", counting)
    options = {"model": folder, "data": save_rows(tmp_path / "rows.jsonl", data), "device": "cpu"}
    options |= {"layers": [0, 2], "fields": "aux,last,prenorm" + ",routes" * ("moe" in model_type)}
    shared = speccache.capture(out=tmp_path / "shared", stream_layers=stream_layers, **options)
    assert rows[-1] == len({tuple(ids[: n + 1]) for ids in samples for n in range(len(ids))})
    assert_equals_the_forward(tmp_path / "shared", load_model(folder), [0, 2])
    single = speccache.capture(out=tmp_path / "single", engine_options={"pack": False}, **options)
    assert shared.digest == single.digest


def test_a_prefix_has_the_bits_of_the_first_sample_that_holds_it(tmp_path):
    samples = [list(range(3, 26)), list(range(3, 12))]
    data = [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in samples]
    folder, rows = save_model(tmp_path / "model"), save_rows(tmp_path / "rows.jsonl", data)
    speccache.capture(model=folder, data=rows, out=tmp_path / "cache", fields="last", device="cpu")
    with torch.no_grad():
        expected = load_model(folder).model(torch.tensor(samples[:1])).last_hidden_state[0]
    whole, prefix = (sample["last_hidden"] for sample in Dataset(tmp_path / "cache"))
    assert same_bits(whole, expected) and same_bits(prefix, expected[:9])


def test_a_forward_builds_no_logits_and_keeps_no_other_layer(model, data, monkeypatch):
    settings = speccache.CaptureSettings(
        model=model, data=data, out="unused", layers=[1], device="cpu"
    )
    producer, target = make_producer(settings), load_model(model)
    monkeypatch.setattr("speccache_forward.loading.load_model", lambda *a, **k: target)
    producer.load()
    target.lm_head.register_forward_hook(lambda module, given, logits: built.append(logits.numel()))
    length, alive, built = 37, [], []

    def count_states(*arguments):
        tensors = (t for t in gc.get_objects() if type(t) is torch.Tensor)
        alive.append(sum(tensor.shape == (1, length, 32) for tensor in tensors))

    for layer in target.model.layers[1:]:
        layer.register_forward_hook(count_states)
    (values,) = producer.forward([speccache.Prompt("a", torch.arange(4, 4 + length).numpy(), None)])
    assert values.keys() == {"aux_hidden", "last_hidden"}
    assert sum(built) == 0
    assert len(alive) == 3 and len(set(alive)) == 1


def test_a_float16_overflow_is_rejected_by_id(tmp_path):
    tilde = make_tokenizer().convert_tokens_to_ids("~")

    def overflow_on_tilde(model):
        model.model.embed_tokens.weight[tilde] = 70_000

    folder = save_model(tmp_path / "model", edit=overflow_on_tilde)
    rows = conversations(30)
    rows[7]["messages"][0]["content"] += "~"
    options = {"model": folder, "data": save_rows(tmp_path / "rows.jsonl", rows), "dtype": "fp16"}
    with pytest.raises(speccache.CaptureError, match=r"embedding\.weight holds NaN or Inf"):
        speccache.capture(out=tmp_path / "with head", **options)
    manifest = speccache.capture(
        out=tmp_path / "cache", engine_options={"store_head": False}, **options
    )
    reject = json.loads((tmp_path / "cache/rejects.jsonl").read_text())
    assert (reject["id"], reject["reason"]) == ("row7", "NaN or Inf values in float16")
    assert (manifest.totals.samples, manifest.totals.rejected) == (29, 1)


def test_a_head_that_cannot_be_rebuilt_is_refused(tmp_path, model, data, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def with_a_secret_scale(self, **arguments):
        output = forward(self, **arguments)
        output.logits = output.logits * 1.1
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", with_a_secret_scale)
    with pytest.raises(speccache.CaptureError, match="store_head=false"):
        speccache.capture(model=model, data=data, out=tmp_path / "a")
    options = {"engine_options": {"store_head": False}}
    assert speccache.capture(model=model, data=data, out=tmp_path / "b", **options).head is None


def test_the_producer_passes_the_test_kit(tmp_path, data):
    folder = save_model(tmp_path / "model", pad_token_id=None)
    settings = speccache.CaptureSettings(model=folder, data=data, out="unused")
    check_producer(lambda: make_producer(settings), tmp_path)
    assert Dataset(tmp_path / "resumed").lengths.tolist() == [1, 2, 7, 33, 300]


def test_default_layers_follow_the_depth():
    assert default_layers(30) == (1, 8, 14, 21, 27)
    assert default_layers(36) == (1, 9, 17, 25, 33)
    assert default_layers(2) == (0, 1)
    for depth in range(1, 100):
        layers = default_layers(depth)
        assert len(layers) == min(depth, 5) and set(layers) <= set(range(depth))
