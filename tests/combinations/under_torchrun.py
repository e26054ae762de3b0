"""Commands for one launch, since each launch spends seconds on imports."""

import json
import sys

import torch.distributed as dist

from tests.support.commands import run

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for arguments in json.loads(sys.argv[1]):
        run(*arguments)
        dist.barrier()
    dist.destroy_process_group()
