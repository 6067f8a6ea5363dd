"""Parsing requirements files, and finding the project files that they refer to."""

import codecs
import posixpath
import re
from dataclasses import dataclass, field

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.tree import LINK, Tree
from fetchml_ray.model.errors import Refused
from fetchml_ray.system.units import MB, format_size

MAX_FILE_SIZE = 16 * MB
_MAX_INCLUDES = 100

_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_URL = re.compile(r"[a-z][a-z0-9+]*://")
_LOGIN = re.compile(r"://([^/@\s]*\$\{\w+\}[^/@\s]*)@([^/\s]+)")
_LOCAL = re.compile(
    r"(?:[\w.\[\], -]+@\s*)?(?:file:(?://)?)?(?:\$\{PROJECT_ROOT\}/)?"
    r"(?P<path>[./][^;\[]*|[^\s;\[@]*/[^;\[]*|[^\s;\[]+\.(?:whl|zip|tar\.gz))"
)
_INCLUDES = ("-r", "--requirement", "-c", "--constraint")
_LINKS = ("-f", "--find-links")
_EDITABLE = ("-e", "--editable")
_INSTALLER_OPTIONS = (
    "-i",
    "--index-url",
    "--extra-index-url",
    "--no-index",
    "--no-binary",
    "--only-binary",
)


@dataclass
class Inputs:
    """Collects the project files and options that a job's requirements depend on."""

    store: BlobStore
    tree: Tree
    files: set[str] = field(default_factory=set)
    """The files that the resolver reads."""
    archives: set[str] = field(default_factory=set)
    """Wheels and source archives in the project, which the installer reads too."""
    projects: set[str] = field(default_factory=set)
    options: list[str] = field(default_factory=list)
    """Lines such as `--index-url`, which the installer needs as well as the resolver."""
    logins: dict[str, str] = field(default_factory=dict)
    """Credentials that use `${NAME}`, by host."""
    has_packages: bool = False
    moving: bool = False
    """Whether a requirement comes from a URL, whose content may change at any time."""

    def find(self, path: str) -> str | None:
        """Resolves a path in the tree, following links. Returns None if it does not exist."""
        for _ in range(10):
            item = self.tree.items.get(path := posixpath.normpath(path))
            if item is None or item.kind != LINK:
                return path if item or path == "." else None
            path = posixpath.join(posixpath.dirname(path), item.content)
        return None

    def need(self, path: str, named_in: str) -> str:
        """Like `find`, but raises Refused if the path does not exist."""
        if not (found := self.find(path)):
            raise Refused(
                f"{named_in} names {path}, which is not in the captured project folder; "
                "check the path, and that .gitignore and .fetchmlignore let it through"
            )
        return found

    def text(self, path: str) -> str:
        """Reads a file's text, and records the file as an input."""
        item = self.tree.items.get(path)
        if not item or not item.is_file or item.size > MAX_FILE_SIZE:
            raise Refused(f"{path} must be a file of at most {format_size(MAX_FILE_SIZE)}")
        self.files.add(path)
        data = self.store.read(item.content)
        # PowerShell's `pip freeze >` writes UTF-16, which pip and uv both accept.
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")

    def follow(self, path: str) -> None:
        """Records a requirements file and everything that it refers to."""
        if path in self.files:
            return
        if len(self.files) > _MAX_INCLUDES:
            raise Refused(f"the requirements include over {_MAX_INCLUDES} files")
        for line in re.sub(r"\\\r?\n", " ", self.text(path)).splitlines():
            self.follow_line(_COMMENT.sub("", line).strip(), path)

    def follow_line(self, line: str, file: str) -> None:
        """Records what one line of the requirements file `file` refers to."""
        option, value = match.groups() if (match := _OPTION.fullmatch(line)) else (None, line)
        value = value.strip("'\"")
        self.logins |= {host: login for login, host in _LOGIN.findall(value)}
        remote = bool(_URL.search(value)) and "file:" not in value
        relative_to_file = posixpath.join(posixpath.dirname(file), value)
        if option in _INSTALLER_OPTIONS or (option in _LINKS and remote):
            self.options.append(line)
        elif remote:
            self.has_packages = self.moving = True
        elif option in _INCLUDES:
            self.follow(self.need(relative_to_file, file))
        elif option in _LINKS:
            folder = self.find(relative_to_file) or self.need(value, file)
            self.options.append(f"--find-links ./{folder}")
            self.archives |= {
                p for p, _ in self.tree.files() if (posixpath.dirname(p) or ".") == folder
            }
        elif value and (option is None or option in _EDITABLE):
            self.has_packages = True
            if local := _LOCAL.match(value.partition(" --")[0]):
                found = self.need(local["path"].strip(), file)
                (self.projects if self.tree.is_folder(found) else self.archives).add(found)
