"""Starts training scripts with their file operations held. It runs with the frameworks' packages.

`serve DESCRIPTOR SCRIPT` imports what the script needs, and forks a process for each request.
`run SOCKET SCRIPT ARGUMENTS` is the command of a job on a real cluster.
"""

import ast
import atexit
import gc
import importlib
import json
import os
import runpy
import shutil
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.frameworks import seccomp
from tests.frameworks.operations import held_calls

MAX_MESSAGE = 65536


def _hand_over(connection, numbers, message):
    """Holds the calls from now on, and passes the listener to the test."""
    listener = seccomp.hold_calls(numbers)
    socket.send_fds(connection, [json.dumps(message).encode()], [listener])
    os.close(listener)


def _run_script(argv):
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def _run_forked(connection, numbers, argv):
    _hand_over(connection, numbers, os.getpid())
    # A rank that finds rank 0 not yet listening would pause for about a second.
    listening = f":{int(os.environ['MASTER_PORT']):04X} {'0' * 32}:0000 0A"
    while (
        os.environ.get("RANK", "0") != "0" and listening not in Path("/proc/net/tcp6").read_text()
    ):
        time.sleep(0.005)
    _run_script(argv)


def _import_for(script):
    """Imports what the script names, and then what a trial run has imported on demand."""
    statements = ast.parse(Path(script).read_text()).body
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), script, "exec"), {})
    folder = Path(tempfile.mkdtemp())  # The child's exit would delete a TemporaryDirectory.

    def try_out():
        _run_script([script])
        (folder / "modules").write_text("\n".join(sys.modules))

    try:
        trial = _fork(try_out, folder, folder / "log", {"RANK": "0", "WORLD_SIZE": "1"})
        if os.waitpid(trial, 0)[1]:
            sys.exit((folder / "log").read_text())
        names = (folder / "modules").read_text().split()
    finally:
        shutil.rmtree(folder)
    for name in names:
        with suppress(Exception):  # Some modules are made at run time.
            importlib.import_module(name)
    gc.freeze()


def _fork(main, folder, log, variables):
    """The child ends as Python does, except that it does not unload modules, which is slow."""
    if pid := os.fork():
        return pid
    code = 0
    try:
        os.chdir(folder)
        os.environ.update(variables)
        tempfile.tempdir = None
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        main()
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        code = 1
        traceback.print_exc()
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        gc.collect()
    finally:
        os._exit(code)


def serve(descriptor, script):
    connection, numbers = socket.socket(fileno=int(descriptor)), held_calls()
    _import_for(script)
    while data := connection.recv(MAX_MESSAGE):
        request = json.loads(data)
        if "wait_for" in request:
            code = os.waitstatus_to_exitcode(os.waitpid(request["wait_for"], 0)[1])
            connection.send(json.dumps(128 - code if code < 0 else code).encode())
            continue
        main = partial(_run_forked, connection, numbers, [script, *request["arguments"]])
        _fork(main, request["folder"], request["log"], request["variables"])


def run(address, *argv):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    _hand_over(connection, held_calls(), int(os.environ["FETCH_ML_NODE_RANK"]))
    _run_script(list(argv))


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
