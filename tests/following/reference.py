"""The order of a followed capture, written from the specification with plain lists."""

import xxhash


def shard_order(count, epoch, low=0):
    if count == 1:
        return [low]
    larger, smaller = count - count // 2, count // 2
    if xxhash.xxh3_64_intdigest(f"{epoch}:{low}:{low + count}".encode()) % 2:
        first, second = shard_order(larger, epoch, low + smaller), shard_order(smaller, epoch, low)
    else:
        first, second = shard_order(larger, epoch, low), shard_order(smaller, epoch, low + larger)
    return [(second if turn % 2 else first)[turn // 2] for turn in range(count)]


def groups(count, epoch, shuffle_shards):
    order, number = shard_order(count, epoch), -(-count // shuffle_shards)
    return [order[count * n // number : count * (n + 1) // number] for n in range(number)]
