"""Write schemas/ from the library's models: `python spec/write_schemas.py`."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from speccache.format.description import Reject, SampleRecord, ShardHeader
from speccache.format.documents import Document, HeadDocument, Manifest, Merge, Plan
from speccache.format.following import (
    FollowerState,
    PlannedFiles,
    RecaptureDifference,
    ShardSummary,
    WindowState,
)
from speccache.format.model import Model

MODELS: dict[str, type[Model]] = {
    "manifest": Manifest,
    "plan": Plan,
    "merge": Merge,
    "head": HeadDocument,
    "shard-header": ShardHeader,
    "sample-record": SampleRecord,
    "reject": Reject,
    "planned-files": PlannedFiles,
    "shard-summary": ShardSummary,
    "recapture-difference": RecaptureDifference,
    "window-state": WindowState,
    "follower-state": FollowerState,
}


class _OfFiles(GenerateJsonSchema):
    """Leaves out what is true only of the constructors: defaults, and no unknown members."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def field_is_required(self, field: Any, total: bool) -> bool:
        return not field.get("serialization_exclude_if")

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def model_schema(self, schema: Any) -> dict[str, Any]:
        members = super().model_schema(schema)
        del members["additionalProperties"]
        return members


def schema_of(model: type[Model]) -> dict[str, Any]:
    schema = model.model_json_schema(mode="serialization", schema_generator=_OfFiles)
    if issubclass(model, Document):
        seal = {"type": "string", "pattern": "^[0-9a-f]{32}$"}
        schema["properties"] = {"checksum": seal} | schema["properties"]
        schema["required"] = ["checksum", *schema["required"]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


if __name__ == "__main__":
    for name, model in MODELS.items():
        file = Path(__file__).parent / "schemas" / f"{name}.schema.json"
        file.write_text(json.dumps(schema_of(model), indent=1) + "\n")
