"""Where things lie in a cache's folder."""

import re

MANIFEST = "manifest.json"
PLAN = "plan.json"
INDEX = "index.arrow"
REJECTS = "rejects.jsonl"
SHARDS = "shards"
PREPARED = "prepared"
RUNS = "runs"
STAGING = "runs/staging"
HEAD = "target/head.json"
WEIGHTS = "target/weights.safetensors"
CONFIG = "target/config.json"
TOKENIZER = "target/tokenizer.json.gz"

SHARD_NAME = re.compile(r"([0-9]{6,})\.arrow")
PREPARED_NAME = re.compile(r"[0-9a-f]{32}\.(prompts|config\.json|tokenizer\.json\.gz)")
RUN_NAME = re.compile(r"speccache-.*\.json")
STAGED_NAME = re.compile(r"speccache-(?P<host>[0-9a-f]{16})-(?P<pid>[0-9]+)-[0-9a-f]+\.tmp")


def shard(number: int) -> str:
    return f"{SHARDS}/{number:06d}.arrow"


def prepared(prompts_hash: str) -> str:
    return f"{PREPARED}/{prompts_hash}.prompts"


def prepared_attachment(plan_id: str, path: str) -> str:
    return f"{PREPARED}/{plan_id}.{path.rpartition('/')[2]}"
