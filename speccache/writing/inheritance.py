"""What a cache takes over from the one that it is converted or salvaged from."""

from collections.abc import Collection, Iterable

from pydantic import JsonValue

from speccache.format.codec import EARLIER_CODECS
from speccache.format.documents import PlanSummary
from speccache.format.identity import TOKENS
from speccache.reading.identity import joint_identity, joint_origin

#: The member of an identity that tells which samples of which cache were taken.
CONVERTED = "converted"
#: The members of an origin that name that cache.
CONVERTED_FROM, SALVAGED_FROM = "converted_from", "salvaged_from"
# The new plan states these for itself.
_OWN = {"fields", "layers", "seed", CONVERTED, EARLIER_CODECS, TOKENS}
_OF_THE_MODEL = ("model", "revision")


def inherit_identity(plans: Iterable[PlanSummary], lossy: Iterable[str]) -> dict[str, JsonValue]:
    """`lossy` names the lossy codecs that the values have been through."""
    identity = {name: value for name, value in joint_identity(plans).items() if name not in _OWN}
    earlier: list[JsonValue] = [*dict.fromkeys(lossy)]
    return identity | {EARLIER_CODECS: earlier} if earlier else identity


def inherit_origin(plans: Collection[PlanSummary]) -> dict[str, str]:
    origin = joint_origin(plans)
    if isinstance(joint_identity(plans).get("weights"), dict):
        # The parts of a merged cache may spell one model in several ways, and one must load it.
        origin = {name: origin[name] for name in origin if name not in _OF_THE_MODEL}
        origin |= {n: v for n, v in next(iter(plans)).origin.items() if n in _OF_THE_MODEL}
    return {name: origin[name] for name in origin if name not in (CONVERTED_FROM, SALVAGED_FROM)}
