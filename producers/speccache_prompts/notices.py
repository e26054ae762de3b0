"""The warnings about rows that are kept."""

from enum import Enum

_OTHER_TEMPLATE = "To keep it, give a template that prints it with --chat-template."
#: In place of LOST_REASONING, where no option that turns thinking on is left to set.
REASONING_NOT_PRINTED = f"the chat template loses the reasoning. {_OTHER_TEMPLATE}"


class Notice(Enum):
    """A report counts the rows as `rows_<name>`, and warns with the value."""

    LOST_SYSTEM_PROMPT = f"the chat template loses the system prompt. {_OTHER_TEMPLATE}"
    LOST_USER_TEXT = f"the chat template loses or alters a user's message. {_OTHER_TEMPLATE}"
    LOST_ANSWER_TEXT = f"the chat template loses or alters an answer's text. {_OTHER_TEMPLATE}"
    LOST_REASONING = (
        "the chat template loses the reasoning. If the target is served thinking, turn that on "
        "with a template option such as enable_thinking."
    )
    LOST_TOOLS = f"the chat template loses the list of tools. {_OTHER_TEMPLATE}"
    LOST_TOOL_PARAMETERS = (
        "the chat template loses a tool's parameters. Write them as a JSON Schema, with "
        "'properties'."
    )
    TOOLS_REPEATED = (
        "the system prompt lists the tools too, so they appear twice. Remove them from the system "
        "prompt, or remove the 'tools' column."
    )
    LOST_TOOL_CALL = (
        "the chat template loses a tool call; an answer with nothing else in it is not "
        f"supervised. {_OTHER_TEMPLATE}"
    )
    UNPARSED_CALL = (
        "a tool result follows an answer in which no tool call was recognised. A call in its text "
        "stays as written, not in the target's syntax. Move it into 'tool_calls'."
    )
    LOST_TOOL_RESULT = f"the chat template loses a tool result. {_OTHER_TEMPLATE}"
    PROMPT_DIFFERS = (
        "the chat template's finished conversation drops or changes part of the prompt (a system "
        "prompt, earlier reasoning or the header). The samples keep the prompt as it is served."
    )
    REASONING_RESTORED = (
        "the chat template drops reasoning that the target generates. It was put back."
    )
    THINK_CLOSED = (
        "the generation prompt opens a think block but the answer has no reasoning, so the block "
        "is closed empty. If the target is served without thinking, set that template option."
    )
    SPECIAL_TOKEN_TEXT = (
        "a message spells out a special token. It becomes that token, as on a server; it does "
        "not move the mask."
    )
    PREFORMATTED_TEXT = (
        "the 'text' column holds special tokens, as a formatted chat would. All of it is "
        "supervised, the user's turns too. To supervise only answers, give messages."
    )
    NO_SPECIAL_TOKEN = (
        "the segments hold none of the target's special tokens. If they were formatted for another "
        "model, capture from the conversations instead."
    )
    DOUBLED_BOS = "the tokens begin with two BOS. One was removed, unless they came as input_ids."
    ANSWERS_CUT_OFF = "later answers begin beyond --max-length and are left out."
    LESS_ROOM = "--max-length leaves the answer fewer tokens than --max-new-tokens."
    UNFINISHED = (
        "an answer was cut short (finish_reason 'length'), so no stop token is added to it."
    )
    LATER_TURNS = (
        "there are several user turns and no answers. Only the first turn is answered, and the "
        "later turns are left out. To answer them all, add --generate-turns all."
    )
    PREFILLED = "the prompt ends in the start of an answer, which the target continues."
    UNANSWERED = "messages follow the last answer. They are left out."
    EMPTY_ANSWER = "an answer is empty. It is not supervised."
    GREETING_DROPPED = (
        "the assistant speaks first, which the chat template refuses. Those messages are left out."
    )
