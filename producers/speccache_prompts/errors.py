"""Why a row or a run is refused."""


class BadRow(Exception):
    """A row that cannot become a sample. Rows with the same cause share `reason` word for word."""

    def __init__(self, reason: str, detail: str = "", remedy: str = "") -> None:
        super().__init__(reason, detail, remedy)
        self.reason = reason
        self.detail = detail
        #: What to do when most rejected rows have this reason, unless it is to fix the rows.
        self.remedy = remedy


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


USE_GENERATE = "To have the target write the answers, add --generate"
IGNORE_COLUMN = (
    "If that key means something else, name it in --ignore-columns (a message's key as "
    "COLUMN.KEY, like messages.weight)"
)
RAISE_MAX_LENGTH = "Raise --max-length"
