"""What a producer will compute, stated before it loads anything."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from pydantic import JsonValue

from speccache.errors import UsageError
from speccache.format.fields import Field, check_field_set, in_standard_order
from speccache.format.target import TargetInfo


@dataclass(frozen=True)
class Recipe:
    """What a producer will compute, stated before it loads anything.

    Attributes:
        fields: What it computes for each token. `input_ids` and `loss_mask` are implied.
        identity: All else that decides the values, by name. A resume with another is refused.
        origin: Names and paths, for people. They may change between runs.
        target: The target's sizes.
        target_config: The target's config.json, to be kept in the cache.
        head_bytes: The size of the embedding, norm and head, or 0 if the cache gets none.
        environment: Hardware and library versions. A resume under others warns.
        forward_tokens: The most tokens in a batch of several prompts.
        pack_tokens: The tokens that fill one forward. Shards then hold a multiple by default.
        warnings: What the user should know before the capture.
        server_command: What starts the server that this capture needs. The dry run shows it.
    """

    fields: Sequence[Field]
    identity: Mapping[str, JsonValue]
    _: KW_ONLY
    origin: Mapping[str, str] = field(default_factory=dict)
    target: TargetInfo | None = None
    target_config: str | None = None
    head_bytes: int = 0
    environment: Mapping[str, str] = field(default_factory=dict)
    forward_tokens: int = 4096
    warnings: Sequence[str] = ()
    server_command: str | None = None
    pack_tokens: int = 0

    def stored_fields(self) -> tuple[Field, ...]:
        """Return all of the cache's fields, the implied ones included."""
        tokens = Field(name="input_ids", dtype=self.target.token_dtype if self.target else "uint32")
        mask = Field(name="loss_mask", dtype="bool")
        try:
            return check_field_set(in_standard_order([tokens, mask, *self.fields]))
        except ValueError as error:
            raise UsageError(f"These fields cannot make a cache: {error}.") from None
