"""Zip and tar files behind one interface. Members are read as streams and never written out."""

import lzma
import stat
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO

from gradclinic_grader.submissions import limits
from gradclinic_grader.submissions.limits import Unreadable

# zipfile raises RuntimeError for a password, and its subclass for an unknown compression.
DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
)
_UTF8_NAME = 0x800
_ENCRYPTED = 0x1


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    modified: float
    is_folder: bool
    is_link: bool


class Archive:
    """Takes over `stream`, which must be seekable."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._zip: zipfile.ZipFile | None = None
        self.members: list[Member] = []
        try:
            is_zip = stream.read(2) == b"PK"
            stream.seek(0)
            if is_zip:
                self._zip = zipfile.ZipFile(stream)
                self.members = [_zip_member(info) for info in self._zip.infolist()]
            else:
                self._tar = tarfile.open(fileobj=stream)  # noqa: SIM115 (ends with the stream)
                self._list_tar()
            if len(self.members) > limits.ARCHIVE_ENTRIES:
                raise Unreadable(f"holds more than the limit of {limits.ARCHIVE_ENTRIES:,} files")
        except Unreadable:
            stream.close()
            raise
        except DAMAGE as error:
            stream.close()
            raise Unreadable("is a damaged or incomplete archive") from error

    def _list_tar(self) -> None:
        for info in self._tar:
            # A tar file has no index: reaching the next header means unpacking this member.
            if info.offset_data + info.size > limits.ARCHIVE_BYTES:
                raise limits.too_large(info.offset_data + info.size, limits.ARCHIVE_BYTES)
            is_link = not (info.isfile() or info.isdir())
            self.members.append(Member(info.name, info.size, info.mtime, info.isdir(), is_link))
            if len(self.members) > limits.ARCHIVE_ENTRIES:
                break

    def open(self, index: int) -> IO[bytes]:
        if self._zip is None:
            stream = self._tar.extractfile(self._tar.getmembers()[index])
            assert stream is not None  # links and folders are never opened
            return stream
        info = self._zip.infolist()[index]
        if info.flag_bits & _ENCRYPTED:
            raise Unreadable("is locked with a password")
        return self._zip.open(info)

    def close(self) -> None:
        self._stream.close()


def _zip_member(info: zipfile.ZipInfo) -> Member:
    name = info.filename
    if not info.flag_bits & _UTF8_NAME:
        # macOS and Canvas write UTF-8 names without saying so, and zipfile then assumes cp437.
        try:
            name = name.encode("cp437").decode("utf-8")
        except UnicodeError:
            name = info.filename
    try:
        modified = datetime(*info.date_time, tzinfo=UTC).timestamp()
    except ValueError:
        modified = 0.0
    is_link = stat.S_ISLNK(info.external_attr >> 16)
    return Member(name, info.file_size, modified, name.endswith(("/", "\\")), is_link)
