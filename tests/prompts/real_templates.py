"""What each real template should give, written down from reading the templates."""

import re
from dataclasses import dataclass

from tests.prompts.helpers import SHARED, make_model


@dataclass(frozen=True)
class Family:
    bos: str | None
    eos: str
    stop: str
    #: Ends a tool call, where `stop` does not.
    call_stop: str | None = None


_QWEN = Family(None, "<|im_end|>", "<|im_end|>")
_LLAMA = Family("<|begin_of_text|>", "<|eot_id|>", "<|eot_id|>")
_SENTENCE = "<\uff5c{}\u2581of\u2581sentence\uff5c>"
_DEEPSEEK = Family(_SENTENCE.format("begin"), _SENTENCE.format("end"), _SENTENCE.format("end"))
_GLM = Family(None, "<|endoftext|>", "<|user|>", "<|observation|>")
_OSS = Family("<|startoftext|>", "<|return|>", "<|return|>", "<|call|>")
_MISTRAL = Family("<s>", "</s>", "</s>")
_KIMI = Family("[BOS]", "[EOS]", "<|im_end|>")
_EMPTY = "<think>\n\n</think>\n\n"
_FINAL = "<|channel|>final<|message|>"
_ANALYSIS = "<|channel|>analysis<|message|>R<|end|><|start|>assistant" + _FINAL
_BLOCK = "<think>\nR\n</think>\n\n"

#: The family; what the target writes before a plain answer; and, with thinking on, before an
#: answer with the reasoning R (None where the template loses it).
TEMPLATES = {
    "qwen2.5": (_QWEN, "", None),
    "qwen2.5-vl": (_QWEN, "", None),
    "qwen3": (_QWEN, _EMPTY, _BLOCK),
    "qwen3-instruct-2507": (_QWEN, "", None),
    "qwen3-vl": (_QWEN, "", None),
    "qwen3.5-think": (_QWEN, "\n</think>\n\n", "R\n</think>\n\n"),
    "llama3": (_LLAMA, "", None),
    "llama3.1": (_LLAMA, "", None),
    "llama3.2": (_LLAMA, "", None),
    "deepseek-v3": (_DEEPSEEK, "", None),
    "deepseek-v3-trl": (_DEEPSEEK, "\n</think>\n\n", "R\n</think>\n\n"),
    "deepseek-r1-distill-llama": (_DEEPSEEK, "\n</think>\n\n", "R\n</think>\n\n"),
    "deepseek-v3.2": (_DEEPSEEK, "", "R</think>"),
    "deepseek-v4": (_DEEPSEEK, "", "R</think>"),
    "glm-4-moe": (_GLM, "\n<think></think>\n", "\n<think>R</think>\n"),
    "glm-4.7-flash": (_GLM, "</think>", "R</think>"),
    "glm-5.2": (_GLM, "</think>", "R</think>"),
    "gpt-oss": (_OSS, _FINAL, _ANALYSIS),
    "gemma3": (Family("<bos>", "<eos>", "<end_of_turn>"), "", None),
    "gemma4": (
        Family("<bos>", "<eos>", "<turn|>", "<|tool_response>"),
        "",
        "<|channel>thought\nR\n<channel|>",
    ),
    "mistral-nemo": (_MISTRAL, "", None),
    "mistral-small-3.2": (_MISTRAL, "", None),
    "ministral-3-reasoning": (_MISTRAL, "", "[THINK]R[/THINK]"),
    "kimi-k2-instruct": (_KIMI, "", None),
    "kimi-k2-thinking": (_KIMI, "<think></think>", "<think>R</think>"),
    "lfm2.5": (Family("<|startoftext|>", "<|im_end|>", "<|im_end|>"), "", "<think>R</think>"),
    "qwen3-training": (_QWEN, _EMPTY, _BLOCK),
    "llama3-training": (_LLAMA, "", None),
    "gpt-oss-training": (_OSS, _FINAL, _ANALYSIS),
    "qwen3-modelopt-training": (_QWEN, _EMPTY, _BLOCK),
}
_MARKER = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z][A-Z_]{3,}\]|\[gMASK\]|<sop>"
)


def real_model(folder, name, kind="bytes"):
    """A tiny BPE tokenizer that has the template's markers as tokens, and the template as it is."""
    family = TEMPLATES[name][0]
    source = (SHARED / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    stops = tuple(filter(None, (family.stop, family.call_stop)))
    specials = sorted({*_MARKER.findall(source), *stops})
    return make_model(
        folder / "model",
        source,
        specials=specials,
        bos=family.bos,
        eos=family.eos,
        stops=stops,
        kind=kind,
    )
