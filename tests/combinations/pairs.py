"""A few cases in which every two choices meet."""

import itertools
import random


def cover_pairs(factors, seed=0):
    """Return cases that hold each pair of values of two factors. Greedy, so not the fewest."""
    generator = random.Random(seed)
    choices = [[(name, value) for value in values] for name, values in factors.items()]
    unmet = dict.fromkeys(
        pair for both in itertools.combinations(choices, 2) for pair in itertools.product(*both)
    )
    cases = []
    while unmet:
        start = dict(next(iter(unmet)))
        tries = [dict(map(generator.choice, choices)) | start for _ in range(200)]
        best = max(tries, key=lambda case: sum(pair in unmet for pair in pairs_of(case)))
        for pair in pairs_of(best):
            unmet.pop(pair, None)
        cases.append(best)
    return cases


def pairs_of(case):
    return itertools.combinations(case.items(), 2)


def cover_values(cases, factors):
    """Return some of the cases, which hold each value of these factors."""
    unmet = {(name, case[name]) for case in cases for name in factors}
    chosen = []
    while unmet:
        chosen.append(max(cases, key=lambda case: len(unmet & case.items())))
        unmet -= chosen[-1].items()
    return chosen
