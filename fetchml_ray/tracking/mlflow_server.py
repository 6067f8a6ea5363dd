"""The home's shared MLflow server. It starts on first use, and outlives a crashed driver."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp

from fetchml_ray.model.home import Home
from fetchml_ray.system.files import make_durable, read_end, read_range, token_in, write_whole
from fetchml_ray.system.ports import listen_again
from fetchml_ray.system.processes import MARK, end_all, signal_all
from fetchml_ray.system.text import last_lines
from fetchml_ray.system.units import KB
from fetchml_ray.tracking.tracker import TrackerDown

_START_TIMEOUT_S = 180
_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    # Its job runner serves features that tracking does not use, and takes most of its memory.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def _mark(home: Home) -> str:
    return token_in(home.path / "mlflow" / "mark")


def stop_server(home: Home) -> None:
    if (home.path / "mlflow").exists():
        end_all(_mark(home), descendants=False)


class SharedServer:
    def __init__(self, home: Home, must_lock: Callable[[], bool]) -> None:
        """A locked server answers only the driver, and nobody else who reaches this loopback."""
        self._home, self._folder, self._must_lock = home, home.path / "mlflow", must_lock
        self._starting = asyncio.Lock()
        self._uri: str | None = None
        self._failure: TrackerDown | None = None

    def invalidate(self) -> None:
        """Forgets the server's address, so that the next use checks whether it still runs."""
        self._uri = None

    @property
    def headers(self) -> dict[str, str]:
        """MLflow has no token, but it can be told to answer to only one host name, kept secret."""
        return {"Host": name} if (name := read_range(self._host_file, 0, KB).decode()) else {}

    async def follow_lock(self) -> None:
        """Stops a server whose lock differs from the settings, so that the next use starts it anew."""
        if bool(self.headers) != self._must_lock() and self._folder.exists():
            async with self._starting:
                await self._stop_if_lock_differs()

    async def _stop_if_lock_differs(self) -> None:
        if bool(self.headers) != (must_lock := self._must_lock()):
            self._uri = None
            await asyncio.to_thread(stop_server, self._home)
            write_whole(self._host_file, os.urandom(24).hex() * must_lock, 0o600)

    async def uri(self, http: aiohttp.ClientSession) -> str:
        """Returns the server's address, starting the server if necessary.

        All who wait for one start share its failure, so that nobody waits for many starts in a row.
        """
        earlier = self._failure
        async with self._starting:
            if self._failure is not earlier and not self._uri:
                raise TrackerDown(str(self._failure))
            await self._stop_if_lock_differs()
            try:
                self._uri = self._uri or await self._ensure_running(http)
            except TrackerDown as error:
                self._failure = error
                raise
            return self._uri

    async def _ensure_running(self, http: aiohttp.ClientSession) -> str:
        deadline, log, launched = (
            time.monotonic() + _START_TIMEOUT_S,
            self._folder / "server.log",
            False,
        )
        while time.monotonic() < deadline:
            if await asyncio.to_thread(signal_all, _mark(self._home), 0, False):
                uri = f"http://127.0.0.1:{self._port_file.read_text()}"
                if await _is_healthy(http, uri):
                    await asyncio.to_thread(self._mark_created)
                    return uri
            elif launched:
                break
            else:
                await asyncio.to_thread(self._launch, log)
                launched = True
            await asyncio.sleep(0.5)
        await asyncio.to_thread(stop_server, self._home)
        log_tail = last_lines(read_end(log, 8 * KB), 2)
        raise TrackerDown(f"the MLflow server did not start; {log} ends with: {log_tail}")

    @property
    def _port_file(self) -> Path:
        return self._folder / "port"

    @property
    def _host_file(self) -> Path:
        return self._folder / "host"

    def _mark_created(self) -> None:
        if self._home.mlflow_creating.exists():
            self._home.mlflow_creating.unlink()
            make_durable([self._folder])

    def _launch(self, log: Path) -> None:
        """Starts the server, on its previous port if possible so that old links keep working."""
        # MLflow cannot open a half-made database. That was never served, so it holds no run.
        if not self._home.has_mlflow_database():
            write_whole(self._home.mlflow_creating, "")
            for ending in ("", "-journal", "-wal", "-shm"):
                (self._folder / f"mlflow.db{ending}").unlink(missing_ok=True)
        with listen_again("127.0.0.1", int(read_range(self._port_file, 0, 9) or 0)) as probe:
            write_whole(self._port_file, port := str(probe.getsockname()[1]))
        command = [
            sys.executable,
            "-I",
            "-m",
            "mlflow",
            "server",
            "--host=127.0.0.1",
            f"--port={port}",
        ]
        command += [
            "--workers=1",
            "--backend-store-uri=sqlite:///mlflow.db",
            "--artifacts-destination=artifacts",
        ]
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "MLFLOW_"))
        }
        if name := self.headers.get("Host"):
            inherited["MLFLOW_SERVER_ALLOWED_HOSTS"] = name
        with log.open("wb") as output:
            # The shell exits at once. Ray would kill a direct child together with the driver.
            subprocess.run(
                ["sh", "-c", '"$@" &', "sh", *command],
                env={**inherited, **_VARIABLES, MARK: _mark(self._home)},
                cwd=self._folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


async def _is_healthy(http: aiohttp.ClientSession, uri: str) -> bool:
    try:
        async with http.get(f"{uri}/health", timeout=aiohttp.ClientTimeout(total=5)) as response:
            return response.ok
    except (aiohttp.ClientError, asyncio.TimeoutError):
        return False
