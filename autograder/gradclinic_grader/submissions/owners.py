"""Whose each file is, by the layout of the download: plain folders, Canvas, Moodle, Gradescope."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import yaml
from dateutil import parser, tz

from gradclinic_grader.submissions.download import ARCHIVE_SUFFIX, CHECKPOINTS, Download, File
from gradclinic_grader.submissions.limits import MB, Unreadable

# The 03 of ada_1234_03_detach.ipynb is a lesson's number, and no upload's.
_CANVAS = re.compile(
    r"(?:(?P<name>.*?)(?:_|-(?=late_)))??(?:(?P<late>LATE|late)_)?"
    r"(?P<id>(?!0\d_)\d+|anon_[A-Za-z0-9]+)_"
    r"(?:(?P<upload>(?!0\d_)\d+)_(?P<file>.+)|(?P<entry>(?:text|link)\.html))"
)
_MOODLE = re.compile(
    r"(?P<name>(?:(?!_\d+_\d+_).)+?)_(?P<id>\d+)_assignsubmission_[a-z]+(?:_(?P<file>.*))?"
)
_GRADESCOPE = re.compile(r"submission_\d+")
_WRAPPER = re.compile(
    r"(.*[ _-])?(submitted|submissions|uploads|export)( ?\(\d+\))?", re.IGNORECASE
)
_HANDED_IN = re.compile(r"\.(pdf|html?|docx?|rar|7z)$", re.IGNORECASE)


@dataclass(frozen=True)
class Upload:
    file: File
    parts: tuple[str, ...]  # its path as the student named it
    order: int = 0  # Canvas numbers its files, so a larger number was uploaded later
    late: bool | None = None
    submitted_at: datetime | None = None
    lms_id: str = ""  # Moodle gives a student another number in each assignment


@dataclass(eq=False)
class Owner:
    name: str
    lms: str = ""
    lms_id: str = ""
    email: str = ""
    uploads: list[Upload] = field(default_factory=list)


class Owners:
    """`found` holds each student once, and `warnings` the files that are nobody's."""

    def __init__(self, download: Download, lessons: Sequence[str]) -> None:
        self._download = download
        self._lessons = lessons
        self._owners: dict[tuple[str, str, str], Owner] = {}
        self.warnings: list[str] = []
        self._top = self._unwrapped(download.files)[1]
        files = download.files
        for lms in (self._gradescope, self._moodle, self._canvas):
            files = list(lms(files))
        if self._owners:
            # What a teacher adds to an unpacked download by hand stands beside the LMS's files.
            lms_folders = {
                u.file.parts[0] for owner in self._owners.values() for u in owner.uploads
            }
            added = [file for file in files if file.kind != "folder"]
            self._plain([f for f in added if f.parts[0] not in lms_folders], 0)
            self._plain([f for f in added if f.parts[0] in lms_folders], max(self._top, 1))
        else:
            self._plain(*self._unwrapped(files))
        self.found = list(self._owners.values())

    def _owner(self, name: str, lms: str = "", lms_id: str = "", email: str = "") -> Owner:
        key = (lms, lms_id or email, "" if lms == "canvas" else name)
        return self._owners.setdefault(key, Owner(name, lms, lms_id, email))

    # Each of the next three takes the files that it knows, and yields the others.

    def _gradescope(self, files: list[File]) -> Iterator[File]:
        entries: dict[tuple[str, ...], Any] = {}
        for file in files:
            if file.name == "submission_metadata.yml" and self._is_export(file, files):
                entries |= {(*file.parts[:-1], str(k)): v for k, v in self._yaml(file).items()}
        for file in files:
            depth = next((n for n in range(len(file.parts) + 1) if file.parts[:n] in entries), 0)
            entry = _without_colons(entries.get(file.parts[:depth]))
            people = entry.get("submitters")
            if not people or not isinstance(people, list):
                yield file
                continue
            when = parse_time(entry.get("created_at"))
            upload = Upload(file, file.parts[depth:] or file.parts[-1:], submitted_at=when)
            for person in map(_without_colons, people):  # a group has several
                name, sid, email = (str(person.get(k) or "") for k in ("name", "sid", "email"))
                name = name or email or file.parts[depth - 1]
                self._owner(name, "gradescope", sid, email).uploads.append(upload)

    def _is_export(self, metadata: File, files: list[File]) -> bool:
        folder = metadata.parts[:-1]
        if len(folder) <= self._top:
            return True
        beside = {
            file.parts[len(folder) :][:1] for file in files if file.parts[: len(folder)] == folder
        }
        several = sum(bool(name and _GRADESCOPE.fullmatch(name[0])) for name in beside) > 1
        return several and not any(map(_GRADESCOPE.fullmatch, folder))

    def _yaml(self, file: File) -> dict[Any, Any]:
        try:
            if file.size > 100 * MB:
                raise Unreadable("is too large")
            # Every value stays text, so that a student id keeps its leading zeros.
            loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
            entries = yaml.load(self._download.read(file), loader)
        except (Unreadable, yaml.YAMLError):
            entries = None
        if isinstance(entries, dict):
            return entries
        self.warnings.append(f"{file.path} cannot be read, so students go by their folders' names")
        return {}

    def _moodle(self, files: list[File]) -> Iterator[File]:
        for file, found, inner in self._named(files, _MOODLE):
            if found is None:
                yield file
                continue
            parts = tuple(filter(None, (found["file"], *inner))) or file.parts[-1:]
            upload = Upload(file, parts, lms_id=found["id"])
            self._owner(found["name"], "moodle", found["id"]).uploads.append(upload)

    def _canvas(self, files: list[File]) -> Iterator[File]:
        for file, found, inner in self._named(files, _CANVAS):
            if found is None:
                yield file
                continue
            id = found["id"]
            name = id if id.startswith("anon_") else found["name"] or id
            parts = (found["file"] or found["entry"], *inner)
            upload = Upload(file, parts, int(found["upload"] or 0), bool(found["late"]))
            self._owner(name, "canvas", id).uploads.append(upload)

    def _named(
        self, files: list[File], pattern: re.Pattern[str]
    ) -> Iterator[tuple[File, re.Match[str] | None, tuple[str, ...]]]:
        """Each file, the part of its path that the LMS named if any, and the parts after that.

        A student can name a file hw_3_1_final.ipynb too. So such a name counts only at the top
        of the download, or in a folder with several students' names.
        """

        def matches(file: File) -> Iterator[tuple[int, re.Match[str]]]:
            for depth, part in enumerate(file.parts):
                if found := pattern.fullmatch(part):
                    yield depth, found

        names: dict[tuple[str, ...], set[tuple[str, str]]] = {}
        for file in files:
            for depth, found in matches(file):
                # Canvas's pattern is the loose one: hw_3_1_a and hw_4_1_b are not two students.
                id = "" if pattern is _CANVAS and found["name"] else found["id"]
                names.setdefault(file.parts[:depth], set()).add((found["name"], id))
        for file in files:
            for depth, found in matches(file):
                if depth <= self._top or len(names[file.parts[:depth]]) > 1:
                    yield file, found, file.parts[depth + 1 :]
                    break
            else:
                yield file, None, ()

    def _unwrapped(self, files: list[File]) -> tuple[list[File], int]:
        """The files of the class, and how many folders lie around the students' own."""
        depth = 0
        while True:
            below = [file for file in files if len(file.parts) > depth]
            names = {file.parts[depth] for file in below}
            holders = {file.parts[depth] for file in below if _is_work(file)} - {CHECKPOINTS}
            if "submitted" in names and names & {"nbgrader_config.py", "gradebook.db", "source"}:
                holders = {"submitted"}  # a whole nbgrader course
            inside = [f for f in below if f.parts[depth] in holders and len(f.parts) > depth + 1]
            if len(holders) != 1 or not inside or not self._wraps(inside, depth):
                return below, depth
            files, depth = inside, depth + 1

    def _wraps(self, files: list[File], depth: int) -> bool:
        """Tell a folder around the whole class from the folder of a class's only student."""
        name = ARCHIVE_SUFFIX.sub("", files[0].parts[depth])
        if _MOODLE.fullmatch(name) or _GRADESCOPE.fullmatch(name):
            return False
        if _WRAPPER.fullmatch(name):
            return True
        work = [file.parts[depth + 1 :] for file in files if _is_work(file)]
        signs = (_WRAPPER, _CANVAS, _MOODLE, _GRADESCOPE)
        if any(sign.fullmatch(parts[0]) for sign in signs for parts in work):
            return True
        if any(len(parts) == 1 and not self._name_in(parts[0]) for parts in work):
            return False
        names = {parts[0] for parts in work if self._name_in(parts[0])} - {CHECKPOINTS}
        return len(names) >= (2 if self._download.is_archive else 3)

    def _name_in(self, file_name: str) -> str:
        """What is left of a file's name without the lesson's: alice_03_detach.ipynb is alice's."""
        name = re.sub(r"\.(ipynb.*|\w{1,4})$", "", ARCHIVE_SUFFIX.sub("", file_name), flags=re.I)
        for lesson in self._lessons:
            name = re.sub(re.escape(lesson), "", name, flags=re.IGNORECASE)
        return re.sub(r"\(\d+\)$|-checkpoint$|^Copy of\b", "", name).strip(" _-.")

    def _plain(self, files: list[File], depth: int) -> None:
        loose = []
        for file in files:
            if len(file.parts) <= depth or file.parts[depth] == CHECKPOINTS:
                continue
            if len(file.parts) > depth + 1 or file.kind in ("folder", "archive"):
                owner = self._owner(ARCHIVE_SUFFIX.sub("", file.parts[depth]))
                owner.uploads.append(Upload(file, file.parts[depth + 1 :] or file.parts[-1:]))
            elif file.kind == "notebook" and (name := self._name_in(file.name)):
                self._owner(name).uploads.append(Upload(file, file.parts[-1:]))
            else:
                loose.append(file)
        if not self._owners and any(file.kind == "notebook" for file in loose):
            owner = self._owner(self._download.name.removesuffix(".ipynb"))
            owner.uploads += [Upload(file, file.parts[-1:]) for file in loose]
            return
        for file in loose:
            if file.kind == "notebook" or _HANDED_IN.search(file.name):
                self.warnings.append(f"{file.path} is in no student's folder, and was left out")


def parse_time(text: object) -> datetime | None:
    """Gradescope ends a time with Z or an offset, and nbgrader with UTC or a zone's name."""
    if not isinstance(text, str) or not re.match(r"\s*\d{4}-\d\d-\d\d", text):
        return None
    clock, _, zone = text.strip()[:100].rpartition(" ")
    try:
        if re.fullmatch(r"[A-Z]\w+/[\w/]+", zone):
            return parser.parse(clock).replace(tzinfo=tz.gettz(zone))
        when = parser.parse(text[:100], tzinfos=_zone)
        when.utcoffset()  # an impossible offset raises only when it is used
        return when
    except (ValueError, OverflowError):
        return None


def _zone(name: str | None, offset: int | None) -> Any:
    return None if offset is None else tz.tzoffset(name, offset)


def _is_work(file: File) -> bool:
    return file.kind in ("notebook", "archive")


def _without_colons(entry: Any) -> dict[str, Any]:
    """Gradescope writes its keys as Ruby symbols."""
    return {k.lstrip(":"): v for k, v in entry.items()} if isinstance(entry, dict) else {}
