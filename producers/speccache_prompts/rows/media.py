"""Detects images, audio and video, by a key's name or by its value."""

import re
from typing import Any

from speccache_prompts.errors import BadRow

# Closed lists, so that `image_caption` or `profile_image_url` stay the metadata that they are.
_BEFORE = "input|decoded|encoded|question|query|prompt|context|source|src|raw|ref|base64|b64"
_AFTER = "url|uri|path|file|name|base64|b64|bytes|data|list|array|value|feature|embed|grid_thw"
_KINDS = {
    **dict.fromkeys(("image", "img", "picture", "photo", "screenshot", "pixel_value"), "image"),
    **dict.fromkeys(("audio", "wav", "waveform", "input_feature"), "audio"),
    "video": "video",
}
_NAME = re.compile(
    rf"(?:(?:{_BEFORE})[_ -]?)?({'|'.join(_KINDS)})s?(?:[_ -]?(?:\d|(?:{_AFTER}|video)s?))*"
)
_DATA_URL = re.compile(r"data:(image|audio|video)/[\w.+-]+;base64,")
_PNG_OR_JPEG = (b"\x89PNG", b"\xff\xd8\xff")
_PNG_OR_JPEG_IN_BASE64 = ("iVBORw0KGgo", "/9j/4")
_ONLY_TEXT = "only text can be captured"


def refuse_media(keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        if (match := _NAME.fullmatch(key)) and value and value == value:
            raise BadRow(f"{_KINDS[match[1]]} input is not supported ({key}); {_ONLY_TEXT}")


def refuse_media_value(key: str, value: Any) -> None:
    """For a key that nothing reads, whatever its name."""
    if kind := _kind(value[0] if isinstance(value, list) and value else value):
        raise BadRow(f"{kind} input is not supported ({key}); {_ONLY_TEXT}")


def _kind(value: Any) -> str:
    if isinstance(value, dict):  # As the datasets library stores them.
        if "sampling_rate" in value and "array" in value:
            return "audio"
        if "bytes" in value and "path" in value:
            return "image or audio"
        value = value.get("bytes")
    if isinstance(value, bytes):
        return "image" if value.startswith(_PNG_OR_JPEG) else ""
    if not isinstance(value, str):
        return ""
    if match := _DATA_URL.match(value):
        return match[1]
    return "image" if value.startswith(_PNG_OR_JPEG_IN_BASE64) else ""
