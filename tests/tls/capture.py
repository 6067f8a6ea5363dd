"""Records every frame on a machine's link. As a program, it is what does the recording."""

import select
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress

_EVERY_PROTOCOL, _SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 3, 33, 263, 6


@contextmanager
def capturing(prefix, file):
    """`prefix` enters a network namespace of the test's own. It fails if a frame was missed."""
    command = [*prefix, sys.executable, __file__, file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as recorder:
        assert recorder.stdout.readline() == b"recording\n"
        yield
        assert recorder.communicate(timeout=60)[0] == b"0 dropped\n"


def _record(file):
    """Until standard input closes."""
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL))
    link.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**29)
    link.bind(("eth0", 0))
    link.setblocking(False)
    print("recording", flush=True)
    with open(file, "wb") as frames:  # noqa: PTH123
        ready = []
        while sys.stdin not in ready:
            ready = select.select([link, sys.stdin], [], [])[0]
            with suppress(BlockingIOError):
                while True:
                    frames.write(link.recv(2**17))
    print(struct.unpack("II", link.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1], "dropped")


if __name__ == "__main__":
    _record(sys.argv[1])
