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
#: Under --window: a summary of each shard that has ever been captured.
SUMMARIES = "window"
#: Asks a capture without a window to write its shards in the order of its followers.
FOLLOWED = "runs/followed"
WINDOW = "runs/window"
WINDOW_STATE = "runs/window/state.json"
FOLLOWERS = "runs/window/followers"
DIFFERENCES = "runs/window/differences"
HEAD = "target/head.json"
WEIGHTS = "target/weights.safetensors"
CONFIG = "target/config.json"
TOKENIZER = "target/tokenizer.json.gz"
# What file systems and file managers put into a folder that is otherwise empty.
HARMLESS = {"lost+found", ".DS_Store", ".snapshot", "Thumbs.db", "desktop.ini", ".gitkeep"}

SHARD_NAME = re.compile(r"([0-9]{6,})\.arrow")
PREPARED_NAME = re.compile(
    r"[0-9a-f]{32}\.(prompts|config\.json|tokenizer\.json\.gz|index\.arrow|files\.json)"
)
SUMMARY_NAME = re.compile(r"([0-9]{6,})\.json")
FOLLOWER_NAME = re.compile(r"(?P<trainer>.+)\.(?P<rank>[0-9]+)of(?P<size>[0-9]+)\.[0-9a-f]+\.json")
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


def planned_files(plan_id: str) -> str:
    return f"{PREPARED}/{plan_id}.files.json"


def summary(number: int) -> str:
    return f"{SUMMARIES}/{number:06d}.json"


def difference(number: int) -> str:
    return f"{DIFFERENCES}/{number:06d}.json"


def follower(trainer: str, rank: int, world_size: int, token: str) -> str:
    return f"{FOLLOWERS}/{trainer}.{rank}of{world_size}.{token}.json"
