"""The simulated cluster in real time, in a thread, with its driver on a port for a browser."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from unittest import mock

import httpx
import uvicorn

from tests.simulation import clock
from tests.simulation.world import _app, simulate

UNTIL_TOLD = {"seconds": 10**6}
"""Keys of a job that runs until `Site.finish`."""


class Site:
    def __init__(self, world, port):
        self.world, self.url = world, f"http://127.0.0.1:{port}"
        self.loop, self.closed = asyncio.get_running_loop(), asyncio.Event()
        self.requests = []
        """The path and query of each request that came through the port."""
        self.interfere = lambda path: None
        """May return a response, which is sent in place of the driver's."""

    async def app(self, scope, receive, send):
        self.requests.append(f"{scope['path']}?{scope['query_string'].decode()}")
        await (self.interfere(scope["path"]) or _app())(scope, receive, send)

    def do(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def get(self, path, **query):
        return self.do(self.world.get(path, **query))

    def post(self, path, **body):
        return self.do(self.world.post(path, **body))

    def submit(self, **keys):
        return self.do(self.world.submit(**UNTIL_TOLD | keys))

    def process(self, job):
        """Waits until the job runs."""
        return self.do(self.world.running(job))

    def write_log(self, job, output):
        with self.process(job).folder.log.open("ab") as log:
            log.write(output.encode() if isinstance(output, str) else output)

    def finish(self, job):
        """Lets the job exit, without waiting for its final state."""
        self.loop.call_soon_threadsafe(self.process(job)._exit)

    def ended(self, *jobs):
        return self.do(self.world.ended(*jobs))

    def status_with(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.get(f"{self.url}/v1/me", headers=headers, trust_env=False).status_code

    def sign_in_address(self, token=None):
        """Without a token, as user1 with the home's."""
        answer = httpx.post(
            f"{self.url}/v1/tickets",
            params={"user": "user1"},
            headers={"Authorization": f"Bearer {token or self.world.home.token}"},
            trust_env=False,
        )
        return f"{self.url}/ui/#ticket={answer.raise_for_status().json()['ticket']}"


@contextmanager
def serving(nodes, **settings):
    """`nodes` gives each node's CPUs and GPUs by its name."""
    started = Future()

    async def scenario(world):
        for name, (cpus, gpus) in nodes.items():
            world.add_node(name, cpus, gpus)
        await world.start()
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        site = Site(world, listener.getsockname()[1])
        config = uvicorn.Config(
            site.app, interface="asgi3", ws="none", lifespan="off", log_config=None
        )
        server = uvicorn.Server(config)
        served = asyncio.ensure_future(server.serve([listener]))
        started.set_result(site)
        await site.closed.wait()
        server.should_exit = server.force_exit = True
        await served

    def run():
        try:
            simulate(scenario, **settings)
        except BaseException as error:
            started.set_exception(error)

    with mock.patch.object(clock, "run", lambda main, _: asyncio.run(main)):
        (thread := threading.Thread(target=run, daemon=True)).start()
        site = started.result(60)
    try:
        yield site
    finally:
        site.loop.call_soon_threadsafe(site.closed.set)
        thread.join(60)
