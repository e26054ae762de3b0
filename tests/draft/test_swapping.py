"""`--swap-vocabulary`, between tokenizers that name the same text differently."""

import pytest
import tokenizers
import torch
import transformers

from tests.support.commands import run_json
from tests.support.models import (
    TOKENIZER_SIZE,
    VOCABULARY,
    load_model,
    make_tokenizer,
    save_model,
)

#: SentencePiece's names, with a fallback token for each byte. The targets' are byte-level BPE's.
PIECES = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁<>aendé", "▁a", "en", "end"]


def save_donor(folder, model_type="llama", **config):
    """A model with PIECES as its tokens. Its padding row is a token that the target's text has."""
    config = {"vocab_size": 300, "num_hidden_layers": 1, "pad_token_id": 70} | config
    save_model(folder, model_type, torch.float32, seed=2, eos_token_id=0, **config)
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return folder


def tables(folder):
    model = load_model(folder)
    return [model.get_input_embeddings().weight, *model.get_output_embeddings().parameters()]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "phi"], ids=["untied", "tied", "biased"])
def test_shared_tokens_keep_their_rows_and_others_average_their_pieces(space, tmp_path, model_type):
    donor, draft = save_donor(tmp_path / "donor", model_type), tmp_path / "draft"
    space.train("external", draft, draft_model=donor, swap_vocabulary=True, max_steps=0)
    pieces = {
        "a": ["a"],
        "Ġ": ["▁"],
        "Ċ": ["<0x0A>"],
        # In byte-level BPE this is one byte, and not the letter of the same name.
        "é": ["<0xE9>"],
        "<end>": ["<", "end", ">"],
        "<pad>": ["<", "<0x70>", "a", "d", ">"],
    }
    target = make_tokenizer()
    for before, after in zip(tables(donor), tables(draft), strict=True):
        assert len(after) == VOCABULARY
        for token, names in pieces.items():
            expected = before[[PIECES.index(name) for name in names]].mean(0)
            torch.testing.assert_close(after[target.convert_tokens_to_ids(token)], expected)
        torch.testing.assert_close(after[-1], after[:TOKENIZER_SIZE].mean(0))

    saved, text = transformers.AutoTokenizer.from_pretrained(draft), "<user>a café 12<end>"
    assert saved.get_vocab() == target.get_vocab() and saved(text) == target(text)
    model = load_model(draft)
    assert (saved.eos_token, model.config.eos_token_id, model.config.pad_token_id) == (
        "<end>",
        3,
        0,
    )
    assert model.generation_config.eos_token_id == [3]


def test_a_swap_to_the_same_tokenizer_changes_no_row(space, tmp_path):
    space.train("external", tmp_path, swap_vocabulary=True, max_steps=0)
    for before, after in zip(tables(space.small), tables(tmp_path), strict=True):
        assert torch.equal(before[:TOKENIZER_SIZE], after[:TOKENIZER_SIZE])


def test_a_swapped_draft_trains_resumes_and_is_accepted(space, tmp_path):
    given = {"draft_model": save_donor(tmp_path / "donor"), "swap_vocabulary": True}
    for steps in (30, 100):
        space.train("external", tmp_path / "draft", max_steps=steps, **given)
    report = space.evaluate(tmp_path / "draft")
    assert report["accept_length"] > 1.3 and report["mismatches"] == 0
    # The row at the donor's padding id is trained too.
    space.train("external", tmp_path / "start", max_steps=0, **given)
    assert not torch.equal(tables(tmp_path / "start")[0][70], tables(tmp_path / "draft")[0][70])


def test_a_draft_with_a_short_context_stops_drafting_at_its_end(space, tmp_path):
    donor, draft = (
        save_donor(tmp_path / "donor", "gpt2", max_position_embeddings=24),
        tmp_path / "d",
    )
    space.train("external", draft, draft_model=donor, swap_vocabulary=True, max_length=24)
    report = space.evaluate(draft, max_new_tokens=30, limit=2)
    assert report["mismatches"] == 0 and len(report["answers"][0]["token_ids"]) == 30
    for engine, flag in {"vllm": "--max-model-len", "sglang": "--context-length"}.items():
        assert (
            f" {flag} 24 "
            in run_json("export", draft, tmp_path / engine, "--to", engine)["command"]
        )


def test_refusals_name_the_remedy(space, tmp_path):
    def error(code, **more):
        return space.train("external", tmp_path / "draft", code=code, **more)["error"]

    assert "add --swap-vocabulary" in error(1, draft_model=save_donor(tmp_path / "donor"))
    hashed = save_donor(tmp_path / "hashed", "deepseek_v4")
    assert "tid2eid has a row for each token" in error(2, draft_model=hashed, swap_vocabulary=True)
