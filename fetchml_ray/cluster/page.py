"""The text at the top of the driver's page in Ray's dashboard."""

import sys

from fetchml_ray.cluster import compat
from fetchml_ray.system.files import read_end
from fetchml_ray.system.units import MB


class Page:
    """The page opens at the start of the actor's standard error, so that file is rewritten.

    What else was written to it stays below the text.
    """

    def __init__(self) -> None:
        self._file = compat.own_stderr_file()
        self._shown = b""

    def show(self, text: str) -> None:
        if not self._file:
            print(text, file=sys.stderr, flush=True)
            return
        rest = read_end(self._file, MB).removeprefix(self._shown)
        self._shown = f"{text}\nThe driver's log is under STDOUT.\n\n".encode(errors="replace")
        self._file.write_bytes(self._shown + rest)
