"""Where things lie in a cache's folder."""

import re

MANIFEST = "manifest.json"
PLAN = "plan.json"
MERGE = "merge.json"
INDEX = "index.arrow"
REJECTS = "rejects.jsonl"
SHARDS = "shards"
PREPARED = "prepared"
RUNS = "runs"
STAGING = "runs/staging"
#: A repair's work in progress. It is removed when the cache is valid again.
REPAIR = "runs/repair"
#: The manifest, while a repair has withdrawn it.
WITHDRAWN = "runs/repair/manifest.json"
#: What a repair has replaced. Only the user deletes it.
SET_ASIDE = "runs/damaged"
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


def merged_plan(plan_id: str) -> str:
    return f"plans/{plan_id}.json"


def prepared(prompts_hash: str) -> str:
    return f"{PREPARED}/{prompts_hash}.prompts"


def prepared_attachment(plan_id: str, path: str) -> str:
    return f"{PREPARED}/{plan_id}.{path.rpartition('/')[2]}"
