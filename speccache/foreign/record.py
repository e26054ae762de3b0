"""The hidden file that `speccache convert` leaves in an export. Other tools ignore it."""

from typing import Any

import pydantic

from speccache.errors import DamagedCacheError, DamagedFileError
from speccache.format.documents import first_validation_error
from speccache.format.model import Count, Model
from speccache.storage import Store

RECORD = ".speccache-export.json"
#: Each sample's conversation hash in 8 big-endian bytes, where the export could not show it.
CONVERSATIONS = ".speccache-conversations"
_MAX_BYTES = 1 << 20


class ExportRecord(Model):
    """What the format cannot say of itself, and what a resume must match."""

    complete: bool
    samples: Count
    declared: dict[str, Any]
    identity: dict[str, Any]
    #: The lossy codecs that the values have been through.
    earlier_codecs: tuple[str, ...] = ()


def read_record(store: Store) -> ExportRecord | None:
    if not store.exists(RECORD):
        return None
    try:
        return ExportRecord.model_validate_json(store.read(RECORD, _MAX_BYTES))
    except (pydantic.ValidationError, DamagedFileError) as error:
        cause = (
            error.cause if isinstance(error, DamagedFileError) else first_validation_error(error)
        )
        raise DamagedCacheError(
            f"{store.name}/{RECORD} is damaged ({cause}). If the conversion that wrote it had "
            "finished, delete that file. Otherwise convert again into a new folder."
        ) from None
