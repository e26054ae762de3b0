"""The whole way: capture, train, export, serve with the printed command, and measure there.

SGLang runs DSpark and DFlash only on a GPU, so for those its own loader is tested instead.
"""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import speccache
from speccache_draft.algorithms import find_algorithm
from tests.draft.helpers import TRAINED_ROWS, make_workspace
from tests.draft.servers import serve_on_cpu
from tests.sglang.servers import LAUNCHER
from tests.support.caches import REPOSITORY
from tests.support.commands import run_json
from tests.support.models import TOKENIZER_SIZE, load_model

SMALLER = {"draft_vocab_size": 200}
WHOLE = {"draft_vocab_size": None}
#: The engines give layers in ascending order, and vLLM has the embedding's and the last one's too.
BLOCK = {"layers": "3,-1,1", "num_layers": 2}
DRAFTS = {
    "eagle3": [WHOLE, SMALLER],
    "dspark": [WHOLE, SMALLER | BLOCK],
    "dflash": [WHOLE | BLOCK, SMALLER],
    # Its model has more padding rows than the target.
    "external": [{}],
}
SERVED = {"vllm": [*DRAFTS], "sglang": ["eagle3", "external"]}
#: With these, one verify step more or less moves an accepted length by less than 0.01.
PROMPTS, NEW_TOKENS = 32, 20
#: SGLang gives every draft the prompt from its second token on, as EAGLE wants it.
SKIPPED_TOKENS = {"vllm": 0, "sglang": 1}


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    """The target has no padding rows, so a whole draft vocabulary has exactly its size."""
    folder = tmp_path_factory.mktemp("serving")
    return make_workspace(folder, unseen=PROMPTS, vocab_size=TOKENIZER_SIZE)


@torch.no_grad()
def plain_verify_steps(space, exported, skipped):
    """Count an external draft's verify steps from whole forwards, with no KV cache."""
    target, draft = load_model(space.target), load_model(exported)
    tokenizer, steps = AutoTokenizer.from_pretrained(space.target), 0
    for line in space.data.read_text().splitlines()[TRAINED_ROWS:]:
        prompt = json.loads(line)["messages"][:1]
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        known, end = len(ids) + 1, len(ids) + NEW_TOKENS
        while len(ids) < end and ids[-1] != tokenizer.eos_token_id:
            ids.append(int(target(torch.tensor([ids])).logits[0, -1].argmax()))
        chosen = draft(torch.tensor([ids[skipped:]])).logits[0].argmax(-1).tolist()
        drafted = dict(enumerate(chosen, skipped + 1))
        while known < len(ids):
            slots = range(known, min(known + 4, len(ids)))
            known = next((n for n in slots if drafted[n] != ids[n]), slots.stop) + 1
            steps += 1
    return steps


@pytest.mark.parametrize(
    ("engine", "algorithm"),
    [
        pytest.param(engine, algorithm, marks=getattr(pytest.mark, engine))
        for engine, algorithms in SERVED.items()
        for algorithm in algorithms
    ],
)
def test_a_served_draft_is_accepted_as_evaluate_says(space, engine, algorithm, tmp_path):
    with contextlib.ExitStack() as stack:
        started = []
        for number, settings in enumerate(DRAFTS[algorithm]):
            draft, out = tmp_path / f"draft{number}", tmp_path / f"served {number}"
            space.train(algorithm, draft, max_steps=200, **settings)
            command = run_json("export", draft, out, "--to", engine)["command"]
            server = stack.enter_context(
                serve_on_cpu(f"{command} --dtype float32", tmp_path / f"{number}.log")
            )
            own = space.evaluate(draft, limit=PROMPTS, max_new_tokens=NEW_TOKENS)
            started.append((server, out, own))
        for server, out, own in started:
            served = run_json(
                *("benchmark", "--url", server.url, "--data", space.data, "--concurrency", 8),
                *("--split", f"train[{TRAINED_ROWS}:]", "--max-new-tokens", NEW_TOKENS),
            )
            assert own["accept_length"] > 1.3
            for name in ("accept_length", "acceptance_by_position"):
                assert served[name] == pytest.approx(own[name], abs=0.02)
            if algorithm == "external":
                skipped = SKIPPED_TOKENS[engine]
                assert served["verify_steps"] == plain_verify_steps(space, out, skipped)
                assert own["verify_steps"] == plain_verify_steps(space, out, 0)


@pytest.mark.sglang
def test_sglangs_own_classes_compute_a_block_drafts_logits(tmp_path):
    space, anchor, expected = make_workspace(tmp_path), 20, {}
    sample = speccache.Dataset(space.cache, layers=[0, 1, 2])[0]
    ids, aux, target = sample["input_ids"], sample["aux_hidden"][:anchor], load_model(space.target)
    inputs = {
        "layers": dict(enumerate(aux.unbind(1))),
        "anchor": int(ids[anchor]),
        "previous": ids[anchor : anchor + 3],
        "embedding": target.get_input_embeddings().weight,
        "head": target.get_output_embeddings().weight,
    }
    for name in ("dspark", "dflash"):
        folder, out = tmp_path / name, tmp_path / f"{name}-served"
        space.train(name, folder, max_steps=20, layers="2,0", num_layers=2)
        run_json("export", folder, out, "--to", "sglang")
        torch.save(inputs, out / "inputs.pt")
        draft, rows = find_algorithm(name).load(folder, inputs["embedding"]), []

        def draw(logits, token_ids, rows=rows):
            rows.append(logits)
            return ids[anchor + len(rows), None]

        list(draft.propose(ids[: anchor + 1], aux[:, [2, 0]], draw))
        expected[out] = torch.stack(rows)

    python = Path(
        os.environ.get("SPECCACHE_TEST_SGLANG") or REPOSITORY / "build/sglang", "bin/python"
    )
    script = Path(__file__).with_name("sglang_block.py")
    subprocess.run(
        [python, "-P", script, LAUNCHER, space.target, *expected],
        cwd=tmp_path,
        check=True,
        timeout=900,
    )
    for out, logits in expected.items():
        # DFlash's first slot is its anchor's.
        served = torch.load(out / "outputs.pt")[-3:, :TOKENIZER_SIZE]
        torch.testing.assert_close(served, logits, atol=1e-3, rtol=0)
