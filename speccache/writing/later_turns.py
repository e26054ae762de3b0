"""Builds the prompts of a shard's later turns from the answers that the target has written."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from speccache.grouping import within_budget
from speccache.writing.prompts import Prompt, PromptSource, TurnError


def planned_batches(prompts: Sequence[Prompt], budget: int) -> Iterator[list[Prompt]]:
    """A shard lists its prompts by turn, so no prompt shares a batch with one that it follows."""
    for _, same_turn in itertools.groupby(prompts, lambda prompt: prompt.turn_number):
        yield from within_budget(same_turn, lambda prompt: prompt.planned_length, budget)


class Conversations:
    """The answers so far in one shard's conversations."""

    def __init__(self, source: PromptSource) -> None:
        self._source = source
        #: None for a turn that was rejected.
        self._answers: defaultdict[int, list[Sequence[int] | None]] = defaultdict(list)

    def record(self, planned: Prompt, answer: Sequence[int] | None) -> None:
        if planned.turn is not None:
            ids = None if answer is None else [int(token) for token in answer]
            self._answers[planned.turn.conversation].append(ids)

    def is_ready(self, planned: Prompt) -> bool:
        turn = planned.turn
        return turn is None or len(self._answers[turn.conversation]) == turn.number - 1

    def prompt(self, planned: Prompt) -> Prompt:
        """Return what the target is to answer, or raise TurnError."""
        if planned.turn is None or planned.turn.number == 1:
            return planned
        earlier = self._answers[planned.turn.conversation]
        answers = [answer for answer in earlier if answer is not None]
        if len(answers) < len(earlier):
            raise TurnError(f"turn {earlier.index(None) + 1} has no answer")
        return self._source.next_prompt(planned, answers)
