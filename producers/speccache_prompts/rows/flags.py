"""Keys that say whether text is supervised, how an answer ended, or that a request failed."""

import re
from typing import Any

from speccache_prompts.errors import IGNORE_COLUMN, BadRow
from speccache_prompts.rows.conversation import LENGTH
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.values import decoded_object, is_blank

#: Keys that say whether to train on something, and the value that means yes.
LOSS_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight"), True),
    **dict.fromkeys(("loss_scale", "sample_weight", "train", "training", "trainable"), True),
    "masked": False,
}
_REASON_KEYS = ("finish_reason", "finishreason", "stop_reason", "done_reason", "finish_details")
_TRUNCATED_KEYS = ("truncated", "is_truncated")
ENDING_KEYS = (*_REASON_KEYS, *_TRUNCATED_KEYS)
STATUS_KEYS = ("status", "status_code", "success", "error")
# Regeneration scripts, SGLang and LangChain keep the finish reason within one of these.
_METADATA_KEYS = ("metadata", "meta", "meta_info", "response_metadata", "generation_info")
_CUT = {
    *(LENGTH, "max_tokens", "max_output_tokens", "max_new_tokens", "max_length"),
    *("model_length", "model_context_window_exceeded"),
}
_STOPPED = {
    *("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "completed"),
    *("tool_calls", "tool_call", "tool_use", "function_call"),
}
_INTERRUPTED = {"abort", "aborted", "cancelled", "content_filter", "error", "refusal", "timeout"}
_SUCCEEDED = {
    *("success", "successful", "succeeded", "ok", "true"),
    *("complete", "completed", "done", "finished", "finished_successfully"),
}
# What other trainers and servers put into the text or the mask, and speccache does not.
_UNSUPPORTED_COLUMN = re.compile(
    r"mask|train_on_\w+|roles_to_train|train(ing)?_details?|history|chat_history|channel|"
    r"tool_calls|function_call|input_schema|prefill|(assistant|response)_prefix|chat_template|"
    r"continue_final_message"
)
_UNSUPPORTED_KEY = re.compile(
    r"(\w+_)?(loss|train|training|trainable|mask|masked|weights?|supervised?)(_\w+)?|learn|ignore|"
    r"channel|recipient|prefix|partial|(is_)?truncated|refusal|text|content|parts|context|"
    r"tools?|functions?|(tool|function)_?(calls?|responses?|results?)|input_schema|"
    r"thoughts?|analysis|reasoning(_text|_content)?|thinking|attachments|files|documents"
)


def loss_flag(keys: Keys, owner: str = "a message") -> bool | None:
    """Return whether the keys ask for supervision, or None if they do not say."""
    if keys.values.keys().isdisjoint(LOSS_KEYS):
        return None
    flags = {}
    for key in keys.filled(*LOSS_KEYS):
        if (value := keys.take(key)) not in (0, 1):
            raise BadRow(f"{owner}'s {key} is neither 0 nor 1", repr(value), IGNORE_COLUMN)
        flags[key] = value == LOSS_KEYS[key]
    if len(set(flags.values())) > 1:
        raise BadRow(f"{owner}'s {' and '.join(flags)} contradict each other; keep one")
    return all(flags.values()) if flags else None


def require_trainable(columns: Keys) -> None:
    """Reject a row that is marked, as a whole, as not to be trained on."""
    flags = {name: columns.values[name] for name in columns.filled(*LOSS_KEYS)}
    if "input_ids" in columns:
        flags.pop("loss_mask", None)
    if isinstance(flags.get("loss"), float):  # A model's score for the row.
        del flags["loss"]
    columns.ignore(*flags)
    if loss_flag(Keys(flags), "the row") is False:
        raise BadRow(f"the row's {next(iter(flags))!r} says not to train on it", "", IGNORE_COLUMN)


def require_desirable(columns: Keys) -> None:
    """Reject an answer that is marked as a bad example for KTO. A `label` of 0 may be a class."""
    for name in columns.filled("label", "kto_tag"):
        is_flag = name == "kto_tag" or isinstance(columns.values[name], bool)
        if is_flag and not columns.take_flag(name):
            raise BadRow(
                f"the row's {name!r} is false, which marks an answer not to be trained on",
                remedy=IGNORE_COLUMN,
            )


def outcome(keys: Keys, owner: str) -> str:
    """Reject a row or an answer that failed, and return its finish reason."""
    _require_success(keys, owner)
    ending = finish_reason(keys)
    for name in keys.filled(*_METADATA_KEYS):
        if isinstance(metadata := decoded_object(keys.values[name]), dict):
            wanted = (*_REASON_KEYS, "error")
            nested = Keys({key: v for key, v in metadata.items() if key.lower() in wanted})
            _require_success(nested, f"{owner}'s {name}")
            ending = finish_reason(nested, ending)
    return ending


def _require_success(keys: Keys, owner: str) -> None:
    """A failed regeneration keeps the original data set's answer, or a part of its own."""
    if keys.values.keys().isdisjoint(STATUS_KEYS):
        return
    for name in keys.filled("status", "status_code"):
        status = keys.take(name)
        if status not in (200, "200") and str(status).strip().lower() not in _SUCCEEDED:
            raise BadRow(
                f"{owner}'s {name!r} is not 'success', so its answer may be missing or another "
                "model's; if it means something else, remove it",
                repr(status),
                IGNORE_COLUMN,
            )
    if keys.take_flag("success") is False:
        raise BadRow(f"{owner}'s 'success' is false", remedy=IGNORE_COLUMN)
    if (error := keys.take("error")) and not is_blank(error):
        raise BadRow(
            f"{owner} has an 'error'; if its answer is valid, remove that",
            repr(error),
            IGNORE_COLUMN,
        )


def finish_reason(keys: Keys, known: str = "") -> str:
    """Return how an answer ended. `known` is what another key says of the same answer."""
    if keys.values.keys().isdisjoint(ENDING_KEYS):
        return known
    cut = {known == LENGTH} if known else set()
    for key in keys.filled(*_REASON_KEYS):
        if isinstance(value := keys.take(key), dict):  # SGLang's own API gives an object.
            value = value.get("type", value)
        word = value.strip().lower() if isinstance(value, str) else ""
        if word in _CUT or word in _STOPPED:
            cut.add(word in _CUT)
            known = value if key == "finish_reason" else known
        # In vLLM, `stop_reason` is the string or the token id that was matched.
        elif key != "stop_reason" or word in _INTERRUPTED or type(value) not in (str, int):
            raise BadRow(
                f"{key!r} says neither that the answer stopped nor 'length'",
                repr(value),
                IGNORE_COLUMN,
            )
    if (truncated := keys.take_flag(*_TRUNCATED_KEYS)) is not None:
        cut.add(truncated)
    if len(cut) > 1:
        raise BadRow(f"{keys.filled(*ENDING_KEYS)[-1]!r} contradicts another finish reason")
    return LENGTH if True in cut else known


def refuse_unsupported_column(name: str, value: Any) -> None:
    # NeMo's `mask` names the role that is not supervised, and ms-swift's `channel` a data set.
    harmless = (name, value) == ("mask", "User") or (
        name == "channel" and value not in ("analysis", "commentary")
    )
    if _UNSUPPORTED_COLUMN.fullmatch(name) and value and not harmless:
        raise BadRow(
            f"the column {name!r} can change the text or the mask, and is not supported in a row "
            "of this shape; move it into the messages, or remove it",
            remedy=IGNORE_COLUMN,
        )


def refuse_unsupported_key(name: str, value: Any) -> None:
    is_off = value is False and name in ("ignore", "refusal", "prefix", "partial")
    if _UNSUPPORTED_KEY.fullmatch(name) and not is_off:
        raise BadRow(
            f"a message's {name!r} can change the text or the mask, and is not supported there; "
            "move it into 'content', or remove it",
            remedy=IGNORE_COLUMN,
        )
