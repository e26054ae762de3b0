"""Tiny BPE tokenizers, templates of our own, and a way to run the source over rows."""

import functools
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    pre_tokenizers,
    processors,
    trainers,
)

from speccache import CaptureSettings, Prompt, Reporter
from speccache.plugin import Reject, TargetInfo
from speccache_prompts import make_source

SHARED = Path(__file__).resolve().parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"{SHARED} is absent")
TARGET = TargetInfo(model_type="tiny", num_layers=2, hidden_size=8, vocab_size=1000)

SPECIALS = ("<s>", "</s>", "<|turn|>", "<|end|>", "<|user|>", "<|bot|>", "<|result|>")
PLAIN = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# Keeps the reasoning of the last answer alone, and gives that one a think block in any case.
THINKING = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
TOOLS = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}\n"
    "{{ m.content }}{% for c in m.tool_calls %}"
    "[{{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# Prints all that a message can hold, in a syntax of its own, and a tool's result as JSON.
AGENT = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% if reasoning_effort %}<|turn|>effort\n{{ reasoning_effort }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<plan>{{ m.reasoning_content }}</plan>{% endif %}"
    "{{ m.content | tojson if m.role == 'tool' else m.content }}"
    "{% for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments | tojson }})"
    "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# Writes calls and results in Hermes tags, and prints any content as Python does.
HERMES = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'tool' %}"
    "<tool_response>\n{{ m.content }}\n</tool_response>{% else %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_TRAINING_TEXT = [
    "system user assistant model tool final analysis think\n\n",
    "What is the capital of France? The capital is Paris. And of Italy? It is Rome.\n\n\n",
    "Hello there, the answer to the question is:  yes.   ",
    "\n\n",
]


@functools.cache
def _trained(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind != "pieces":
        # GPT-2's rule parts two line breaks only when a word follows; later models keep them one.
        steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")]
        if kind == "bytes":
            steps.insert(0, pre_tokenizers.Split(Regex(r" ?\w+| ?[^\s\w]+|\s*\n|\s+"), "isolated"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # Like SentencePiece: a text on its own gains a leading space.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_TRAINING_TEXT * 4, trainer)
    return tokenizer.to_str()


def make_model(
    folder,
    template=PLAIN,
    *,
    specials=SPECIALS,
    bos="<s>",
    eos="</s>",
    stops=("<|end|>",),
    kind="bytes",
):
    """Write a model folder whose tokenizer adds a BOS and has no pad token."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer.from_str(_trained(kind))
    names = dict.fromkeys(filter(None, (bos, eos, *specials)))
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in names])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": eos,
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    stop_ids = [tokenizer.token_to_id(name) for name in stops]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return folder


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def chat(*texts, **columns):
    """A row in which user and assistant take turns. A message may be given whole."""
    messages = [
        text if isinstance(text, dict) else (user, assistant)[position % 2](text)
        for position, text in enumerate(texts)
    ]
    return {"messages": messages, **columns}


def call(name, arguments, call_id):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def numbered_rows(count):
    return [chat(f"Question {n}: caf\u00e9 \u4e2d\u6587?", f"Answer {n}.") for n in range(count)]


def jsonl(rows):
    """Text stands for a line as it is."""
    lines = (r if isinstance(r, str) else json.dumps(r, ensure_ascii=False) for r in rows)
    return "".join(f"{line}\n" for line in lines)


def source_for(model, data, **settings):
    values = {"model": model, "data": data, "out": model.parent / "cache", **settings}
    return make_source(CaptureSettings.parse(values), TARGET)


@dataclass
class Result:
    prompts: list
    rejects: list
    counts: dict
    warnings: str
    identity: dict
    tokenizer: Tokenizer | None

    def decode(self, ids):
        return self.tokenizer.decode([int(i) for i in ids], skip_special_tokens=False)

    @property
    def texts(self):
        return [self.decode(prompt.input_ids) for prompt in self.prompts]

    @property
    def supervised(self):
        """For each sample, the text of each supervised stretch."""
        return [
            [self.decode(prompt.input_ids[start:end]) for start, end in stretches(prompt)]
            for prompt in self.prompts
        ]

    @property
    def marked(self):
        """Each sample's text, with its supervised stretches in double brackets."""
        texts = []
        for prompt in self.prompts:
            edges = [0, *(edge for span in stretches(prompt) for edge in span), len(prompt)]
            pieces = [self.decode(prompt.input_ids[a:b]) for a, b in itertools.pairwise(edges)]
            texts.append("".join(f"[[{p}]]" if n % 2 else p for n, p in enumerate(pieces)))
        return texts

    @property
    def values(self):
        return [(p.id, p.source, p.input_ids.tolist(), p.loss_mask.tolist()) for p in self.prompts]


def stretches(prompt):
    mask = [False, *prompt.loss_mask.tolist(), False]
    edges = [place for place in range(len(mask) - 1) if mask[place] != mask[place + 1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


def read(model, data, *, pinned=None, **settings):
    source = source_for(model, data, **settings)
    identity = source.identify(pinned or {})
    items = list(source.read(Reporter()))
    report, text = source.report(), source.tokenizer_json()
    return Result(
        [item for item in items if isinstance(item, Prompt)],
        [item for item in items if isinstance(item, Reject)],
        dict(report.counts),
        "\n".join(report.warnings),
        identity,
        Tokenizer.from_str(text) if text else None,
    )


def prepare(model, rows, **settings):
    data = model.parent / "rows.jsonl"
    data.write_text(jsonl(rows), encoding="utf-8")
    return read(model, data, **settings)
