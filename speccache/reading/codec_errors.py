"""The error that lossy codecs have left in each column of hidden states."""

import warnings

from speccache.errors import UsageError
from speccache.format.codec import EARLIER_CODECS, Codec
from speccache.format.documents import Manifest, ShardEntry
from speccache.format.fields import columns_of

# The row error of another tool's float8_e4m3fn states. Three bits of mantissa give about 2.6%.
_FP8_ERROR = 0.03
# Just over the error of compact:draft, which is the largest that drafts were trained on.
_MOST_ERROR_FOR_LOGITS = 0.06


def codec_errors(manifest: Manifest) -> dict[str, float]:
    """Return each column's mean row error: that of its worst shard, plus any earlier codecs'.

    Where unsupervised rows have a larger error, this is the error of the others.
    """
    errors = earlier_errors(manifest)
    for name in errors:
        errors[name] += max((_shard_error(shard, name) for shard in manifest.shards), default=0.0)
    return errors


def unsupervised_error(manifest: Manifest) -> float:
    """Return the further error of final states that have no supervised token at or beside them."""
    codecs = filter(None, map(_parse, manifest.lossy_codecs()))
    return sum(codec.unsupervised_error or 0.0 for codec in codecs)


def earlier_errors(manifest: Manifest) -> dict[str, float]:
    """The source of a conversion leaves no measured error, only what its codecs aimed at."""
    listed = (plan.identity.get(EARLIER_CODECS) for plan in manifest.plans)
    chains = {tuple(map(str, codecs)) for codecs in listed if isinstance(codecs, list)}
    return {
        name: max((sum(_aim(codec, name) for codec in chain) for chain in chains), default=0.0)
        for name, column in columns_of(manifest.fields).items()
        if column.hidden
    }


def warn_of_coarse_logits(manifest: Manifest, name: str) -> None:
    """Warn if the final state, which a trainer turns into its targets, has a large error."""
    column = "last_hidden" if manifest.field("last_hidden") else "last_hidden_prenorm"
    if (error := codec_errors(manifest).get(column, 0.0)) > _MOST_ERROR_FOR_LOGITS:
        warnings.warn(
            f"{column} of {name} has a row error of {error:.0%} from "
            f"{', '.join(manifest.lossy_codecs())}, so logits made from it are far from the "
            "target's. Capture, or convert an exact cache, with a smaller error for that field, "
            "as in --codec compact:draft.",
            stacklevel=3,
        )


def _shard_error(shard: ShardEntry, column: str) -> float:
    if shard.codec.unsupervised_error and column.startswith("last_hidden"):
        return shard.codec.error  # The measured mean mixes both kinds of rows.
    if column in shard.row_errors:
        return shard.row_errors[column].mean
    # A shard of a running capture has yet to be measured.
    return shard.codec.error_of(column) if shard.samples and shard.codec.name == "compact" else 0.0


def _aim(name: str, column: str) -> float:
    if codec := _parse(name):
        return codec.error_of(column)
    return _FP8_ERROR if name == "fp8" else 0.0


def _parse(name: str) -> Codec | None:
    try:
        return Codec.parse(name)
    except UsageError:  # Another tool's, or a later version's.
        return None
