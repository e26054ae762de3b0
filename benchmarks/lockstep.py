"""Simulates how much of the ranks' time is useful under --fsdp, where forwards run in lockstep.

    python benchmarks/lockstep.py --data FILE [--repeats 1 16 72] [--ranks 8 64]

The shards, their owners and order, and the packs come from the product's own code, for a GPU and
GLM-5.2's 72 KiB a token. The data is repeated in new orders to make larger captures. The model:

- A step ends when its most costly forward does. A rank goes straight on to its next shard, and
  idles after its last. The useful share is the forwards' cost over ranks times the steps' cost.
- A forward costs its rows, where a shared prefix counts once. "With attention", each sample also
  costs its length squared over --attention-tokens, the length at which attention doubles its cost.
- A step has no fixed cost, such as gathering weights, which would favour fewer forwards further.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from synthetic import read_prompts

from speccache import Field, Prompt, Recipe, Reporter
from speccache.format.codec import Codec
from speccache.format.documents import Plan
from speccache.format.shard_order import shard_positions
from speccache.writing.assignment import Assignment
from speccache.writing.lockstep import largest_first
from speccache.writing.planning import Planner
from speccache_forward.pack_sizes import PACK_TOKENS, consecutive_packs, even_packs
from speccache_forward.prefixes import Pack, PrefixTree

BUDGET, WIDTH = PACK_TOKENS["cuda"], 6144
FIELDS = [
    Field(name="aux_hidden", dtype="bfloat16", shape=(WIDTH,), layers=(1, 20, 38, 56, 75)),
    Field(name="last_hidden", dtype="bfloat16", shape=(WIDTH,)),
]


def repeated(prompts: list[Prompt], times: int) -> list[Prompt]:
    random = np.random.default_rng(0)
    orders = [range(len(prompts)), *(random.permutation(len(prompts)) for _ in range(times - 1))]
    return [
        dataclasses.replace(prompts[n], id=str(count))
        for count, n in enumerate(itertools.chain.from_iterable(orders))
    ]


def plan_shards(
    prompts: list[Prompt], pack_tokens: int, shard_tokens: int | None
) -> tuple[Plan, list[PrefixTree]]:
    recipe = Recipe(FIELDS, {}, pack_tokens=pack_tokens)
    planner = Planner("simulated", prompts, recipe, None, shard_tokens, Codec.parse("raw"))
    with planner.prepare(None, None, Reporter()) as prepared:
        return prepared.plan, [
            PrefixTree([prompts[n].input_ids for n in group], shares=True)
            for group in prepared.groups
        ]


@dataclasses.dataclass(frozen=True)
class Schedule:
    plan: Plan
    packs: list[list[Pack]]
    sorts_shards: bool = False

    def useful_share(self, ranks: int, cost: Callable[[Pack], float]) -> float:
        numbers = range(len(self.packs))
        assignment, by_rank = Assignment.balance(ranks, numbers), []
        positions = shard_positions(len(numbers), 0)
        for rank in range(ranks):
            own = [number for number in numbers if assignment.owner(number) == rank]
            own.sort(key=positions.item)
            own = largest_first(self.plan, own) if self.sorts_shards else own
            by_rank.append([cost(pack) for number in own for pack in self.packs[number]])
        steps = np.array(list(itertools.zip_longest(*by_rank, fillvalue=0)))
        return float(steps.sum() / (ranks * steps.max(axis=1).sum()))


def schedules(prompts: list[Prompt], shard_tokens: int | None) -> Iterator[tuple[str, Schedule]]:
    plan, trees = plan_shards(prompts, 0, shard_tokens)
    for name, budget in (("one sample a forward", 0), ("consecutive packs", BUDGET)):
        yield name, Schedule(plan, [list(consecutive_packs(tree, budget)) for tree in trees])
    plan, trees = plan_shards(prompts, BUDGET, shard_tokens)
    packs = [list(even_packs(tree, BUDGET)) for tree in trees]
    yield "even packs", Schedule(plan, packs, sorts_shards=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="examples/conversations.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 16, 72])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--shard-tokens", type=int)
    # Qwen3-4B's: 7.3 GFLOP a token in its layers' weights, and 0.295 MFLOP a token of the sample.
    parser.add_argument("--attention-tokens", type=int, default=24_600)
    arguments = parser.parse_args()
    corpus = read_prompts(arguments.data, arguments.model, None, BUDGET)

    def with_attention(pack: Pack) -> float:
        return pack.rows + sum(len(ids) ** 2 for ids in pack.samples) / arguments.attention_tokens

    print(f"Useful share at {arguments.ranks} ranks. The targets at 8 and 64 are 0.85 and 0.75.")
    for times in arguments.repeats:
        print(f"The data {times} time(s), {times * sum(map(len, corpus)):,} tokens:")
        for name, schedule in schedules(repeated(corpus, times), arguments.shard_tokens):
            by_rows, by_both = (
                ", ".join(f"{schedule.useful_share(ranks, cost):.2f}" for ranks in arguments.ranks)
                for cost in (lambda pack: pack.rows, with_attention)
            )
            print(
                f"  {name}: {by_rows} (with attention {by_both}); {len(schedule.packs):,} shards "
                f"of up to {schedule.plan.shard_tokens:,} tokens, "
                f"{sum(map(len, schedule.packs)):,} forwards",
                flush=True,
            )


if __name__ == "__main__":
    main()
