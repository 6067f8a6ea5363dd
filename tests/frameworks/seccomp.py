"""Linux's seccomp notifications, with which one process holds and answers another's system calls.

LD_PRELOAD would miss some: safetensors renames its files without the C library.
"""

import ctypes
import fcntl
import struct
from contextlib import suppress
from typing import NamedTuple

_LOAD_NUMBER, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
_NEW_LISTENER = 8
_WAIT_KILLABLE = 32
"""Only a fatal signal ends a held call, as with a call that waits for a disk."""
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")


class Call(NamedTuple):
    id: int
    thread: int
    number: int
    arguments: list[int]


def numbers_of(names):
    """Returns the names by their numbers, without the calls that this processor lacks."""
    resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name
    return {number: name for name in names if (number := resolve(name.encode())) >= 0}


def hold_calls(numbers):
    """Makes these calls of this thread and its descendants wait. Returns the listener's descriptor."""
    rules = [(_LOAD_NUMBER, 0, 0, 0)]
    for number in numbers:
        rules += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NOTIFY)]
    rules.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    (seccomp,), libc = numbers_of(["seccomp"]), ctypes.CDLL(None, use_errno=True)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    listener = libc.syscall(seccomp, _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), "holding system calls needs Linux 5.19 or later")
    return listener


def receive(listener):
    """Returns the next call, or None if its thread has died meanwhile."""
    data = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, data)
    except FileNotFoundError:
        return None
    id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(data)
    return Call(id, thread, number, arguments)


def answer(listener, call, error=0):
    """Lets the kernel carry out the call, or makes it fail with this errno."""
    with suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(call.id, 0, -error, 0 if error else _CONTINUE))
