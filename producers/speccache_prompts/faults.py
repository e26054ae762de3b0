"""Why a row or a run is refused."""


class BadRow(Exception):
    """A row that cannot become a sample. Rows with the same fault share `reason` word for word."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
