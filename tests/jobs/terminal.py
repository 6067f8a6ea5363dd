"""A command on a real pseudo-terminal."""

import fcntl
import os
import select
import struct
import subprocess
import termios
from contextlib import suppress

from tests.lab import until, write


class OnTerminal:
    def __init__(self, lab, *arguments, rows=24, columns=80):
        self._own, theirs = os.openpty()
        self.resize(rows, columns)
        self.screen, self._seen = "", 0
        self.process = subprocess.Popen(
            [*lab.prefix, "setsid", "--ctty", lab.program, *map(str, arguments)],
            env={**lab.variables, "TERM": "vt100"},
            cwd=write(lab.folder / "empty", {}),
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._own)

    def type(self, text):
        os.write(self._own, text.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._own, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def shows(self, text):
        """Waits for text that has not been waited for yet."""
        until(lambda: text in self._read()[self._seen :], 60, lambda: self.screen)
        self._seen = self.screen.index(text, self._seen) + len(text)

    def exit_code(self):
        until(lambda: self._read() and self.process.poll() is not None, 60, lambda: self.screen)
        return self.process.returncode

    def echoes(self):
        return bool(termios.tcgetattr(self._own)[3] & termios.ECHO)

    def _read(self):
        with suppress(OSError):
            while select.select([self._own], [], [], 0)[0] and (data := os.read(self._own, 65536)):
                self.screen += data.decode(errors="replace")
        return self.screen


def use_a_shell(lab, job, *options):
    """Types, resizes and interrupts as a person would."""
    with OnTerminal(lab, "exec", job, *options, rows=30, columns=100) as terminal:
        until(lambda: not terminal.echoes(), what=terminal._read)
        terminal.type('echo "in $FETCH_ML_JOB_ID on $TERM, $(stty size)"\n')
        terminal.shows(f"in {job} on vt100, 30 100")
        terminal.resize(40, 120)
        terminal.type('until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; echo $((6*7))!\n')
        terminal.shows("42!")
        terminal.type("sh -c 'echo asleep$((1+1)); exec sleep 600'\n")
        terminal.shows("asleep2")
        terminal.type("\x03")
        terminal.shows("^C")
        terminal.type('echo "ended with $?"\n')
        terminal.shows("ended with 130")
        terminal.type("exit 7\n")
        assert terminal.exit_code() == 7
        assert terminal.echoes()
