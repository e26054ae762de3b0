"""A capture as a process of its own: `python -m tests.storage.writer_process URL KIND [SEED]`."""

import asyncio
import os
import signal
import sys

import s3fs

import speccache
from tests.support.caches import hidden, make_head, make_prompts, write_cache


def write(location, kind, seed=0):
    if kind == "small":
        prompts = make_prompts([5, 300, 3, 17, 9, 2, 40, 11], seed)
        return write_cache(location, prompts, head=make_head(), shard_tokens=20)
    # The second shard, of 48 MB, is uploaded in parts.
    return write_cache(location, make_prompts([4, 2000]), hidden(width=4000), shard_tokens=100)


def die_after_the_first_part():
    call, has_first_shard = s3fs.S3FileSystem._call_s3, asyncio.Event()

    async def call_and_die(self, method, *arguments, **options):
        result = await call(self, method, *arguments, **options)
        if method == "put_object" and "/shards/" in options["Key"]:
            has_first_shard.set()
        if method == "upload_part":
            await has_first_shard.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    s3fs.S3FileSystem._call_s3 = call_and_die


if __name__ == "__main__":
    url, kind, *seed = sys.argv[1:]
    if kind == "killed":
        die_after_the_first_part()
    try:
        print(*write(url, kind, *map(int, seed)))
    except speccache.IdentityError:
        print("refused")
