"""Builds happen once, while jobs wait, and hold no slot."""

import os

import psutil
import pytest

from tests.lab import is_alive, python, until, write
from tests.projects import serving, source_archive

WAITING = """
    import time, urllib.request
    open("/proc/self/comm", "w").write({name!r})
    while urllib.request.urlopen("http://{host}/gate").read():
        time.sleep(0.05)
"""


@pytest.fixture
def slow(tmp_path):
    """A project whose environment builds until the gate is emptied, in processes named after the test."""
    gate = write(tmp_path / "site", {"gate": "shut"}) / "gate"
    with serving(gate.parent) as host:
        source = source_archive("slow", WAITING.format(host=host, name=name_of(gate)))
        write(gate.parent, {"slow-1.zip": source})
        yield (
            write(tmp_path / "code", {"requirements.txt": f"slow @ http://{host}/slow-1.zip"}),
            gate,
        )
        gate.write_text("")


def name_of(gate):
    return f"b{hash(gate) % 16**10:x}"


def builders(gate):
    return [
        each.pid
        for each in psutil.process_iter(["name"])
        if each.info["name"] == name_of(gate) and is_alive(each)
    ]


@pytest.mark.slow
def test_eight_jobs_share_one_build_which_survives_being_killed(lab, slow):
    code, gate = slow
    jobs = lab.client.submit_many(
        [lab.spec(python("import slow"), code=code, runtime="process")] * 8
    )
    (first,) = until(lambda: builders(gate))
    lab.waits_for(jobs[0], "on ")
    lab.run("true", resources={"cpus": 4})
    assert builders(gate) == [first]
    os.killpg(os.getpgid(first), 9)
    assert len(until(lambda: [pid for pid in builders(gate) if pid != first])) == 1
    gate.write_text("")
    assert [lab.succeeded(job).logs() for job in jobs] == ["slow 1\n"] * 8
    assert len({job.manifest().environment.key for job in jobs}) == 1


def test_a_job_is_prepared_while_it_waits_and_the_work_is_dropped_with_it(lab, slow):
    code, gate = slow
    lab.hold(resources={"cpus": 4})
    job = lab.submit("true", code=code)
    builder = psutil.Process(*until(lambda: builders(gate)))
    job.cancel()
    until(lambda: not is_alive(builder))
    until(lambda: not any(lab.home.node.glob("*/drafts/*")))
