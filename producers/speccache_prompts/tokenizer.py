"""The target's tokenizer, and the ids at which the target stops."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from speccache import CaptureSettings, UsageError
from speccache.plugin import TokenizerInfo, require_extra
from speccache_prompts.encoder import Encoder
from speccache_prompts.errors import first_line

_VOCABULARY_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")


@dataclass(frozen=True)
class Tokenizer:
    pretrained: Any
    stop_ids: tuple[int, ...]

    @cached_property
    def info(self) -> TokenizerInfo:
        return TokenizerInfo(
            size=max(self.pretrained.get_vocab().values()) + 1,
            bos_id=self.pretrained.bos_token_id,
            pad_id=self.pretrained.pad_token_id,
            eos_ids=self.stop_ids,
        )

    @property
    def special_tokens(self) -> dict[str, Any]:
        """The variables that transformers gives a template, such as `bos_token`."""
        return dict(self.pretrained.special_tokens_map)

    def to_json(self) -> str | None:
        backend = self._backend
        return None if backend is None else str(backend.to_str())

    def sha256(self) -> str:
        """Covers the vocabulary, the merges, every step around them and the special tokens."""
        text = self.to_json()
        whole = json.loads(text) if text else self.pretrained.get_vocab()
        described = [whole, self.special_tokens, None if text else self._vocabulary_hashes()]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def encoder(self) -> Encoder:
        backend = self._backend
        return Encoder(
            self.pretrained if backend is None else backend,
            added=self.pretrained.added_tokens_decoder,
            bos_id=self.pretrained.bos_token_id,
            stop_ids=self.stop_ids,
        )

    @cached_property
    def _backend(self) -> Any:
        backend = getattr(self.pretrained, "backend_tokenizer", None)
        if backend is not None:
            # A tokenizer's files may ask for these, which would each spoil a rendered chat.
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = False
        return backend

    def _vocabulary_hashes(self) -> list[str]:
        files = [self.pretrained.init_kwargs.get(key) for key in self.pretrained.vocab_files_names]
        return [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files if file]


def load_tokenizer(settings: CaptureSettings) -> Tokenizer | None:
    """Return None for a model folder that has no tokenizer."""
    folder = Path(settings.model).expanduser()
    # Given such a folder, transformers makes up an empty tokenizer and raises no error.
    if folder.is_dir() and not any(any(folder.glob(name)) for name in _VOCABULARY_FILES):
        return None
    require_extra("capture", "Tokenising")
    import transformers

    model = str(folder) if folder.is_dir() else settings.model
    try:
        pretrained = transformers.AutoTokenizer.from_pretrained(
            model, revision=settings.revision, trust_remote_code=settings.trust_remote_code
        )
        stop_ids = _configured_stop_ids(transformers, model, settings.revision)
        is_made_up = len(pretrained) <= len(pretrained.added_tokens_decoder)
    except Exception as error:  # It raises the errors of all that it calls.
        needs_code = "trust_remote_code" in str(error)
        raise UsageError(
            f"Cannot load the tokenizer of {settings.model}: {first_line(error)} "
            + (
                "If you trust the model's own code, add --trust-remote-code."
                if needs_code
                else "Check --model and --revision, and that its tokenizer files are whole."
            )
        ) from None
    if is_made_up:
        return None
    if pretrained.eos_token_id is not None:
        stop_ids.insert(0, pretrained.eos_token_id)
    return Tokenizer(pretrained, tuple(dict.fromkeys(stop_ids)))


def _configured_stop_ids(transformers: Any, model: str, revision: str | None) -> list[int]:
    ids: list[int] = []
    for name in ("generation_config.json", "config.json"):
        file = transformers.utils.cached_file(
            model, name, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        config = json.loads(Path(file).read_bytes()) if file else {}
        for section in (config, config.get("text_config") or {}):
            value = section.get("eos_token_id")
            listed = value if isinstance(value, list) else [value]
            ids += [number for number in listed if isinstance(number, int) and number >= 0]
    return ids
