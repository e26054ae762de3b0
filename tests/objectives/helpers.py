"""Tiny real caches, and the objectives' formulas written out in float64, a row at a time."""

import numpy as np
import torch
from tokenizers import Tokenizer, models

import speccache
from speccache import Field, Head, Prompt, Recipe
from speccache.plugin import HeadInfo, PromptSource, TargetInfo, TokenizerInfo

TOKENS, ROWS, WIDTH, K = 20, 24, 8, 5
TEMPERATURE, TOP_P = 0.7, 0.85
POLICY = {"kind": "policy", "temperature": TEMPERATURE, "top_p": TOP_P, "rows": "supervised"}
RAW = {"kind": "raw", "rows": "supervised"}
# A sample that starts supervised tempts its neighbour's last row; one has no row with a loss.
MASKS = ("00001110", "11011", "1", "001100111", "011")


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


WEIGHT = random(ROWS, WIDTH, seed=1)
# The padding rows would win every other position, if they were let in.
WEIGHT[TOKENS:] *= 50
HEAD = Head(HeadInfo(num_logits=ROWS, logit_multiplier=0.8, soft_cap=9.0), WEIGHT, WEIGHT)


def teacher_logits(hidden):
    return 9 * torch.tanh(hidden.double() @ WEIGHT[:TOKENS].double().T * 0.8 / 9)


def serve(logits, top_k=K, top_p=TOP_P):
    """The serving policy of one row of logits, over the whole vocabulary."""
    p = (logits / TEMPERATURE).softmax(-1)
    best = sorted(range(len(p)), key=lambda token: (-logits[token].item(), token))[:top_k]
    kept = best[:1]
    while len(kept) < len(best) and p[kept].sum() / p[best].sum() < top_p:
        kept = best[: len(kept) + 1]
    p = p * torch.tensor([token in kept for token in range(len(p))])
    return p / p.sum()


def word_tokenizer(words):
    return Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?"))


class Source(PromptSource):
    def __init__(self, prompts, words):
        self.prompts, self.words = prompts, words
        self.tokenizer = TokenizerInfo(size=len(words) if words else TOKENS)

    def identify(self, pinned):
        return {}

    def read(self, reporter):
        return iter(self.prompts)

    def tokenizer_json(self):
        return word_tokenizer(self.words).to_str() if self.words else None


def make_prompt(name, ids, mask):
    return Prompt(str(name), np.array(ids), np.array([bit == "1" for bit in mask]))


def write_cache(folder, *, hidden="float32", topk=None, head=HEAD, prompts=None, words=None):
    draw = np.random.default_rng(0)
    prompts = prompts or [
        make_prompt(n, draw.integers(0, TOKENS, len(mask)), mask) for n, mask in enumerate(MASKS)
    ]
    fields = [Field(name="last_hidden", dtype=hidden, shape=(WIDTH,))] if hidden else []
    if topk:
        fields.append(Field(name="topk_ids", dtype="uint16", shape=(K,)))
        fields.append(Field(name="topk_logprobs", dtype="float16", shape=(K,), attributes=topk))
    target = TargetInfo(model_type="tiny", num_layers=1, hidden_size=WIDTH, vocab_size=ROWS)
    recipe = Recipe(fields, {}, target=target, head_bytes=WEIGHT.nbytes if head else 0)
    with speccache.Writer(folder, Source(prompts, words), recipe) as writer:
        if head:
            writer.write_head(head)
        for batch in writer.batches():
            for prompt in batch:
                values = _compute(prompt, topk)
                writer.write(prompt, {field.name: values[field.name] for field in fields})
    return speccache.Dataset(folder)


def _compute(prompt, topk):
    states = random(len(prompt), WIDTH, seed=int(prompt.id) + 10)
    logits = teacher_logits(states)
    p = logits.softmax(-1) if topk == RAW else torch.stack([serve(row) for row in logits])
    logprobs, ids = p.log().topk(K)
    logprobs[~torch.tensor([*prompt.loss_mask[1:].tolist(), False])] = -torch.inf
    return {"last_hidden": states, "topk_ids": ids, "topk_logprobs": logprobs}


def stored_policy(sample, row):
    p = torch.zeros(TOKENS, dtype=torch.float64)
    for token, logprob in zip(sample["topk_ids"][row], sample["topk_logprobs"][row], strict=True):
        p[token] += logprob.double().exp()
    return p / p.sum()


def formula(kind, logits, sample, row, token_ids=range(TOKENS)):
    """Return the loss, TVD, cross-entropy and top-1 agreement of one draft row."""
    token_ids = list(token_ids)
    logits = (
        torch.full((TOKENS,), -torch.inf)
        .double()
        .index_copy(0, torch.tensor(token_ids), logits[: len(token_ids)].double())
    )
    if kind in ("sparse", "deployment"):
        p, q = stored_policy(sample, row), (logits / TEMPERATURE).softmax(-1)
    else:
        p, q = teacher_logits(sample["last_hidden"][row]).softmax(-1), logits.softmax(-1)
    tvd = (p - (serve(logits) if kind == "deployment" else q)).abs().sum() / 2
    within = p[token_ids] / p[token_ids].sum()
    loss = {
        "soft_ce": -(within * q[token_ids].log()).sum(),
        "kl": (within * (within / q[token_ids]).log()).sum(),
    }.get(kind, tvd)
    label = int(sample["input_ids"][row + 1])
    cross_entropy = -q[label].log() if label in token_ids else 0 * tvd
    return torch.stack([loss, tvd, cross_entropy, (p.argmax() == q.argmax()).double()])


def expected_rows(kind, drafts, samples, ahead=1, token_ids=range(TOKENS)):
    """`formula` for every position that counts, as four vectors."""
    rows = [
        formula(kind, draft[token - ahead], sample, token - 1, token_ids)
        for draft, sample in zip(drafts, samples, strict=True)
        for token in range(ahead, len(draft))
        if sample["loss_mask"][token]
    ]
    return torch.stack(rows).float().unbind(-1)


def make_drafts(samples, width=TOKENS):
    return [
        (2 * random(len(sample["input_ids"]), width, seed=n)).requires_grad_()
        for n, sample in enumerate(samples)
    ]


def with_drafts(samples, drafts):
    return [sample | {"draft": draft} for sample, draft in zip(samples, drafts, strict=True)]


def assert_equal_with_gradients(actual, expected, leaves):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    got, wanted = (
        torch.autograd.grad(values.sum(), leaves, retain_graph=True, materialize_grads=True)
        for values in (actual, expected)
    )
    assert any(gradient.any() for gradient in wanted)
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4)
