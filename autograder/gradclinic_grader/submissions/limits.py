"""How much of an upload is read. Each limit stands far above what honest work needs."""

MB = 1024 * 1024

FILE_BYTES = 200 * MB  # one notebook, outputs included
CELLS = 5_000
CODE_CHARACTERS = 1_000_000  # all the code of one notebook
STUDENT_NOTEBOOKS = 200
STUDENT_BYTES = 1024 * MB  # all the notebooks of one student
ARCHIVE_ENTRIES = 200_000
ARCHIVE_BYTES = 2048 * MB  # what is unpacked from one archive inside the download
ARCHIVE_DEPTH = 4


class Unreadable(Exception):
    """A file cannot be used. The message completes a sentence that begins with the file's name."""


def too_large(size: int, limit: int) -> Unreadable:
    return Unreadable(f"is too large: {size / MB:,.0f} MB, and the limit is {limit / MB:,.0f} MB")
