"""Commands, terminals and forwarded ports inside a running job."""

from pydantic import Base64Bytes, Field

from fetchml_ray.model.spec.fields import Label, Text, Word
from fetchml_ray.model.strict import Document, Section
from fetchml_ray.protocol.http.base import Answer, Owner


class Stacks(Owner):
    force: bool = False
    rank: int | None = Field(None, ge=0)


class TerminalSize(Section):
    rows: int = Field(ge=0, lt=2**16)
    columns: int = Field(ge=0, lt=2**16)
    name: Label = "xterm"


class OpenSession(Owner):
    session: Word = Field(description="A new name, so that a repeat starts nothing more.")
    rank: int = Field(0, ge=0)
    force: bool = False
    argv: list[Text] = Field([], max_length=10_000, description="Left out, a shell.")
    port: int | None = Field(None, ge=1, lt=2**16, description="In place of a command.")
    terminal: TerminalSize | None = None


class InSession(Document):
    session: Word
    attempt: int = Field(ge=1)
    rank: int = Field(0, ge=0)


class FeedSession(InSession):
    offset: int = Field(ge=0, description="How many bytes came before these.")
    data: Base64Bytes = Field(b"", repr=False)
    last: bool = False
    terminal: TerminalSize | None = None


class ReadSession(InSession):
    offset: int = Field(ge=0, description="How many chunks have been read.")
    timeout: float = Field(0, ge=0, le=30)


class CloseSession(InSession):
    leaving: bool = Field(False, description="An interactive job is to end.")


class Opened(Answer):
    attempt: int


class Fed(Answer):
    offset: int
    """How much of its input it has taken."""


class SessionOutput(Answer):
    chunks: list[tuple[int, str]]
    """In base64, each with 1 for standard output or 2 for standard error."""
    exit_code: int | None
