"""Random conversations, and a writer for each dialect."""

import json
from dataclasses import dataclass, field

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_WORDS = ["Paris.", "the answer", "final", "caf\u00e9", "It is 4", 'say "no"', "a\nb", "think"]


@dataclass
class Answer:
    reasoning: str
    text: str
    #: Each is an id, a name, the arguments and the result.
    calls: list = field(default_factory=list)
    supervised: bool = True

    @property
    def flag(self):
        return {} if self.supervised else {"weight": 0}


@dataclass
class Chat:
    system: str
    #: Questions, as text, and answers.
    turns: list
    tools: list


def random_chat(draw, *, reasoning=True, tools=True, parallel=True):
    def words():
        return " ".join(draw.choices(_WORDS, k=draw.randint(1, 3)))

    def thought():
        return words() if reasoning and draw.random() < 0.6 else ""

    turns, names = [], ["weather", "clock"] if tools else []
    for number in range(draw.randint(1, 3)):
        turns.append(words())
        if names and draw.random() < 0.6:
            results = [words(), {"text": words(), "n": 3}, [words(), words()]]
            calls = [
                (f"call{number}000{n}", name, {"city": words()}, draw.choice(results))
                for n, name in enumerate(draw.sample(names, draw.randint(1, 2 if parallel else 1)))
            ]
            first = thought()
            turns.append(Answer(first, "" if first else draw.choice(["", words()]), calls))
        turns.append(Answer(thought(), words(), supervised=draw.random() < 0.8))
    turns[-1].supervised = True
    functions = [{"name": name, "description": "Now", "parameters": SCHEMA} for name in names]
    return Chat(draw.choice(["", words()]), turns, functions)


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _messages(chat, write_answer, role="role", content="content", user="user"):
    messages = [{role: "system", content: chat.system}] if chat.system else []
    for turn in chat.turns:
        messages += [{role: user, content: turn}] if isinstance(turn, str) else write_answer(turn)
    return messages


def _results(answer):
    return [{"role": "tool", "tool_call_id": i, "content": r} for i, _, _, r in answer.calls]


def openai(chat, *, ids=True):
    def write(answer):
        calls = [
            {"id": i if ids else None, "type": "function", "function": {"name": n, "arguments": a}}
            for i, n, a, _ in answer.calls
        ]
        message = {"role": "assistant", "content": answer.text or None, **answer.flag}
        message |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        results = [r if ids else {**r, "tool_call_id": None} for r in _results(answer)]
        return [message | ({"tool_calls": calls} if calls else {}), *results]

    tools = [{"type": "function", "function": function} for function in chat.tools]
    return {"messages": _messages(chat, write), "tools": tools}


def responses(chat):
    def write(answer):
        thought = [{"type": "reasoning_text", "text": answer.reasoning}]
        items = [{"type": "reasoning", "content": thought}] if answer.reasoning else []
        if answer.text:
            text = [{"type": "output_text", "text": answer.text, "annotations": []}]
            items.append({"type": "message", "role": "assistant", "content": text})
        for i, name, arguments, _ in answer.calls:
            call = {"call_id": i, "name": name, "arguments": _dumps(arguments)}
            items.append({"type": "function_call", "id": "fc_1", "status": "completed", **call})
        return [item | answer.flag for item in items] + [
            {"type": "function_call_output", "call_id": i, "output": r}
            for i, _, _, r in answer.calls
        ]

    tools = [{"type": "function", **function} for function in chat.tools]
    return {"messages": _messages(chat, write), "tools": tools}


def anthropic(chat):
    def write(answer):
        blocks = [{"type": "thinking", "thinking": answer.reasoning, "signature": "x"}]
        blocks = blocks if answer.reasoning else []
        blocks += [{"type": "text", "text": answer.text}] if answer.text else []
        blocks += [
            {"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a, _ in answer.calls
        ]
        results = [
            {"type": "tool_result", "tool_use_id": i, "content": r} for i, _, _, r in answer.calls
        ]
        reply = [{"role": "user", "content": results}] if results else []
        return [{"role": "assistant", "content": blocks, **answer.flag}, *reply]

    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in chat.tools
    ]
    messages = _messages(chat, write)[1 if chat.system else 0 :]
    return {"system": chat.system, "messages": messages, "tools": tools}


def harmony(chat):
    def write(answer):
        said = [("analysis", answer.reasoning)]
        said.append(("commentary" if answer.calls else "final", answer.text))
        messages = [{"channel": channel, "content": text} for channel, text in said if text]
        messages += [
            {"channel": "commentary", "recipient": f"functions.{n}", "content": _dumps(a)}
            for _, n, a, _ in answer.calls
        ]
        return [{"role": "assistant", **message, **answer.flag} for message in messages] + [
            {"role": "tool", "channel": "commentary", "recipient": "assistant", "content": r}
            for *_, r in answer.calls
        ]

    return {"messages": _messages(chat, write), "tools": chat.tools}


def _sharegpt(chat, write):
    messages = _messages(chat, write, "from", "value", "human")
    return {"conversations": messages, "tools": _dumps(chat.tools)}


def _call_texts(answer):
    return [_dumps({"name": name, "arguments": a}) for _, name, a, _ in answer.calls]


def sharegpt(chat):
    def write(answer):
        said = [{"from": "gpt", "value": answer.text, "reasoning": answer.reasoning}]
        said += [{"from": "function_call", "value": text} for text in _call_texts(answer)]
        results = [{"from": "observation", "value": r} for *_, r in answer.calls]
        return [message | answer.flag for message in said] + results

    return _sharegpt(chat, write)


def hermes(chat):
    def write(answer):
        lines = [answer.text] if answer.text else []
        lines += [f"<tool_call>\n{text}\n</tool_call>" for text in _call_texts(answer)]
        said = {"from": "gpt", "value": "\n".join(lines), "thinking": answer.reasoning}
        results = [r for *_, r in answer.calls]
        if not results or not all(isinstance(r, str) for r in results):
            return [said | answer.flag, *({"from": "tool", "value": r} for r in results)]
        tagged = "\n".join(f"<tool_response>\n{r}\n</tool_response>" for r in results)
        return [said | answer.flag, {"from": "tool", "value": tagged}]

    return _sharegpt(chat, write)


def typed_parts(chat):
    def write(answer):
        pieces = [("reasoning", answer.reasoning), ("text", answer.text[:2])]
        pieces += [("text", answer.text[2:]), *(("tool_call", t) for t in _call_texts(answer))]
        parts = [{"type": kind, "value": v, "train": answer.supervised} for kind, v in pieces if v]
        results = [
            [{"type": "text", "value": r}] if isinstance(r, str) else r for *_, r in answer.calls
        ]
        return [
            {"role": "assistant", "content": parts},
            *({"role": "tool", "content": result} for result in results),
        ]

    return {"messages": _messages(chat, write), "tools": chat.tools}


def prompt_and_completion(chat):
    row = openai(chat)
    return {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "tools": chat.tools}


WITH_IDS = (responses, anthropic, prompt_and_completion)
WITHOUT_IDS = (harmony, sharegpt, hermes, typed_parts)
