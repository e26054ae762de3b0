"""The values of the golden caches. Every float is exact in bfloat16 and in float16."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

#: Each sample's id, source and length.
SAMPLES = [("first", "formula", 5), ("one token", "formula", 1), ("zwölf", "", 260)]
VOCABULARY, WIDTH, TOP_K, EXPERTS = 24, 4, 3, 6
LAYERS = [2, -1, "final"]


def states(number: int, length: int, salt: int) -> Array:
    token, channel = np.arange(length)[:, None], np.arange(WIDTH)
    values: Array = ((7 * token + 13 * channel + 29 * number + 31 * salt) % 61 - 30) / 8
    return values.astype(np.float32)


def sample(number: int, length: int | None = None) -> dict[str, Array]:
    length = length or SAMPLES[number][2]
    token, slot = np.arange(length)[:, None], np.arange(TOP_K)
    filled = slot < (token + number) % (TOP_K + 1)
    routes = (token[:, :, None] + np.arange(2)[:, None] + 2 * np.arange(2)) % EXPERTS
    routes[-1] = -1
    return {
        "input_ids": (5 * token[:, 0] + number) % VOCABULARY,
        "loss_mask": token[:, 0] % 4 >= 2,
        "aux_hidden": np.stack([states(number, length, salt) for salt in (1, 2, 3)], axis=1),
        "last_hidden": states(number, length, 3),
        "last_hidden_prenorm": states(number, length, 4),
        "topk_ids": np.where(filled, (token + 5 * slot) % VOCABULARY, 0),
        "topk_logprobs": np.where(filled, -1 - slot - token % 4 / 4, -np.inf).astype(np.float32),
        "routed_experts": routes,
        "reward": (token[:, 0] / 2).astype(np.float32),
    }


def weights() -> dict[str, Array]:
    return {
        "embedding.weight": states(0, VOCABULARY, 5),
        "head.weight": states(0, VOCABULARY, 6),
        "norm.weight": states(0, 1, 7)[0],
    }


# The caches of the other codecs are wider, and have more layers, a shared prefix and outliers.

CODED_SAMPLES = [("short", "formula", 40), ("one token", "formula", 1), ("long", "", 280)]
CODED_WIDTH, PREFIX = 70, 20
CODED_LAYERS = [-1, 0, 1, 2, 3, 4, 5, "final"]


def coded_states(token_ids: Array, salt: int) -> Array:
    token, channel = token_ids[:, None], np.arange(CODED_WIDTH)
    position = np.arange(len(token_ids))[:, None]
    by_token = (token * (channel + 3) ** 2 + channel) % 53 - 26
    noise = (position * (channel + salt + 1) ** 2 + position**2) % 7 - 3
    values: Array = (by_token * (1 + salt % 3) + noise + channel % 5).astype(np.float32) / 8
    values[3::50, 7] = 96
    values[0, 11] = 24_576
    return values


def coded_sample(number: int) -> dict[str, Array]:
    found = sample(number, CODED_SAMPLES[number][2])
    found["input_ids"][:PREFIX] = np.arange(PREFIX)[: len(found["input_ids"])]
    slots = [coded_states(found["input_ids"], salt) for salt in range(len(CODED_LAYERS) + 1)]
    # A padding token's embedding.
    slots[0][found["input_ids"] == 5] = 0
    return found | {
        "aux_hidden": np.stack(slots[:-1], axis=1),
        "last_hidden": slots[-2],
        "last_hidden_prenorm": slots[-1],
    }


DRAFT_CODEC = "compact:aux=30%,last=0.2%,unsupervised=5%"


def draft_sample(number: int) -> dict[str, Array]:
    """The same, with longer runs of tokens that are not supervised."""
    found = coded_sample(number)
    return found | {"loss_mask": np.arange(len(found["input_ids"])) % 16 >= 8}


# A merged cache has a plan for each codec, and each plan two samples: numbers 0 to 7.

MERGED_CODECS = ["raw", "lossless", "int8", "compact"]
MERGED_WIDTH, MERGED_VOCABULARY = 12, 70_000
#: A third party's field `of_<dtype>` for each of these, with the dtype's ends among its values.
EXTREMES = {
    "bool": (False, True),
    "uint8": (0, 255),
    "int8": (-128, 127),
    "uint16": (0, 65_535),
    "int16": (-32_768, 32_767),
    "uint32": (0, 2**32 - 1),
    "int32": (-(2**31), 2**31 - 1),
    "int64": (-(2**63), 2**63 - 1),
    "bfloat16": (-(2.0**127), 2.0**-133),
    "float16": (-65_504.0, 2.0**-24),
    "float32": (-(2.0**127), 2.0**-149),
}


def merged_sample(dtype: str, number: int) -> dict[str, Array]:
    """Under float16 a sample has a field of each dtype, and under float32 top-k and routes."""
    token = np.arange(9 + number)
    token_ids = (5 * token + number) % VOCABULARY
    slots = [coded_states(token_ids, salt)[:, :MERGED_WIDTH] for salt in range(3)]
    # Thirds fill every bit of the dtype.
    hidden = (np.stack(slots, axis=1).astype(np.float64) / 3).astype(dtype)
    found = {"loss_mask": token >= 4, "aux_hidden": hidden[:, :2]}
    if dtype == "float16":
        grid = (token[:, None, None, None] + np.arange(12).reshape(2, 3, 2)).astype(np.float32)
        found |= {f"of_{name}": np.array(ends)[token % 2] for name, ends in EXTREMES.items()}
        return found | {"input_ids": token_ids, "last_hidden_prenorm": hidden[:, 2], "grid": grid}
    filled = ((token >= 3) & (token < token[-1]))[:, None] & (np.arange(2) <= token[:, None] % 2)
    logprobs = np.where(token[:, None] % 2, [-0.35667494, -1.2039728], 0).astype(np.float32)
    return found | {
        "input_ids": MERGED_VOCABULARY - 1 - token_ids,
        "last_hidden": hidden[:, 2],
        "topk_ids": np.where(filled, 65_535 + token[:, None] + np.arange(2), 0),
        "topk_logprobs": np.where(filled, logprobs, -np.inf).astype(np.float32),
        "routed_experts": (37 * token[:, None, None] + np.arange(2)) % 300,
    }


def merged_weights() -> dict[str, Array]:
    """A tied head with a bias, after a layer norm."""
    rows = coded_states(np.arange(VOCABULARY + 3), 4)[1:, 20 : 20 + MERGED_WIDTH]
    return {
        "embedding.weight": rows[:VOCABULARY],
        "head.bias": np.arange(VOCABULARY, dtype=np.float32) / 4,
        "norm.weight": rows[-2],
        "norm.bias": rows[-1],
    }
