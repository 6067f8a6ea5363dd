"""How long the pages take to open in Chromium: with many jobs, and with a long log."""

import statistics
from collections.abc import Iterator

import psutil

from benchmarks.measuring import Figure, growth, new_lab, ratio
from benchmarks.searching import JOBS, fill
from fetchml_ray.system.units import GB, KB, MB
from tests.browser import chromium
from tests.lab import Lab
from tests.pages.tab import Tab

ROUNDS = 11
LINE = "epoch 1  loss: 0.5  accuracy: 0.9"
_NOTE_WHEN_SHOWN = """
    const shown = {};
    new MutationObserver(() => {
        shown.list ??= document.querySelector("table") ? performance.now() : undefined;
        const last = document.querySelector(".log")?.lastChild?.previousSibling;
        shown.log ??= last?.data.endsWith("the end\\n") ? performance.now() : undefined;
    }).observe(document, {childList: true, subtree: true});
    window.shown = shown;
"""
_BYTES_FETCHED = (
    "return performance.getEntries().reduce((sum, each) => sum + (each.transferSize ?? 0), 0)"
)


def opening_ms(tab: Tab, address: str, what: str) -> float:
    """From the start of a new visit until the browser has the table, or the log's last line."""
    tab.load(address)
    return tab.until(lambda: tab.run(f"return window.shown.{what}"))


def median_ms(tab: Tab, what: str, *addresses: str) -> list[float]:
    """Takes turns between them, so that a busy moment hits all alike."""
    rounds = [[opening_ms(tab, address, what) for address in addresses] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def with_ended_jobs(tab: Tab, lab: Lab, count: int) -> str:
    """Signs the browser in, and returns the address of the pages."""
    lab.run("true")
    lab.cli("down")
    fill(lab, range(count - 1))
    lab.up("--cpus", 2)
    assert lab.client.status()["jobs"]["succeeded"] == count
    opening_ms(tab, address := lab.client.ui(browser=False), "list")
    return address.partition("#")[0]


def add_waiting_jobs(lab: Lab, count: int) -> None:
    lab.cli("drain")
    for start in range(0, count, 10_000):
        numbers = range(start, min(count, start + 10_000))
        lab.client.submit_many(lab.spec(["echo", "{n}"], params={"n": n}) for n in numbers)


def long_log(tab: Tab, lab: Lab, url: str) -> Iterator[Figure]:
    jobs = [lab.run(f"yes '{LINE}' | head -c {size}; echo; echo the end") for size in (GB, MB)]
    long, short = (f"{url}#/jobs/{job.id}" for job in jobs)
    driver = psutil.Process(lab.client.status()["driver_pid"])
    (added,) = growth([driver], lambda: opening_ms(tab, long, "log"))
    assert "of 1 GB" in tab.shows("The last")
    fetched = tab.run(_BYTES_FETCHED) / KB
    yield Figure("KB fetched to open a 1 GB log at its end", fetched, at_most=1024)
    yield Figure("MB added to the driver by that", added)
    times = median_ms(tab, "log", long, short)
    yield ratio("opening it, over a 1 MB log", *times, "ms", at_most=2)


def measure() -> Iterator[Figure]:
    with chromium() as browser, new_lab() as few, new_lab() as many:
        script = {"source": _NOTE_WHEN_SHOWN}
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", script)
        tab, sizes = Tab(browser, None), ((many, JOBS), (few, 100))
        urls = [with_ended_jobs(tab, lab, count) for lab, count in sizes]

        def compared(what: str, page: str, **target: float) -> Figure:
            times = median_ms(tab, "list", *(f"{url}#/{page}" for url in urls))
            return ratio(f"{what}, 100,000 over 100", *times, "ms", **target)

        yield compared("the list of ended jobs", "jobs", at_most=2)
        yield compared("a search of them", "jobs?where=params.lr<0.01&sort=metrics.loss")
        yield from long_log(tab, few, urls[1])
        try:
            for lab, count in sizes:
                add_waiting_jobs(lab, count)
            yield compared("the list, with as many waiting jobs too", "jobs", at_most=2)
            yield compared("the queue of them", "queue", at_most=2)
        finally:
            for lab, _ in sizes:
                lab.cli("down")  # Or else each waiting job would be cancelled first.
