"""How long the pages take to open in Chromium: with many jobs, and with a long log."""

import statistics
from collections.abc import Iterator

import psutil

from benchmarks.measuring import Figure, growth, new_lab, ratio
from benchmarks.searching import JOBS, fill
from fetchml_ray.system.units import GB, KB, MB
from tests.browser import chromium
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


def measure() -> Iterator[Figure]:
    with chromium() as browser, new_lab() as few, new_lab() as many:
        browser.execute_cdp_cmd(
            "Page.addScriptToEvaluateOnNewDocument", {"source": _NOTE_WHEN_SHOWN}
        )
        tab, urls = Tab(browser, None), []
        for lab, count in ((many, JOBS), (few, 100)):
            lab.run("true")
            lab.cli("down")
            fill(lab, range(count - 1))
            lab.up("--cpus", 2)
            assert lab.client.status()["jobs"]["succeeded"] == count
            opening_ms(tab, address := lab.client.ui(browser=False), "list")
            urls.append(address.partition("#")[0])

        for what, page, target in (
            ("the list of jobs", "jobs", {"at_most": 2}),
            ("the queue", "queue", {"at_most": 2}),
            ("a search", "jobs?where=params.lr<0.01&sort=metrics.loss", {}),
        ):
            times = median_ms(tab, "list", *(f"{url}#/{page}" for url in urls))
            yield ratio(f"{what} with 100,000 jobs, over 100", *times, "ms", **target)

        jobs = [few.run(f"yes '{LINE}' | head -c {size}; echo; echo the end") for size in (GB, MB)]
        long, short = (f"{urls[1]}#/jobs/{job.id}" for job in jobs)
        driver = psutil.Process(few.client.status()["driver_pid"])
        (added,) = growth([driver], lambda: opening_ms(tab, long, "log"))
        assert "of 1 GB" in tab.shows("The last")
        yield Figure(
            "KB fetched to open a 1 GB log at its end", tab.run(_BYTES_FETCHED) / KB, at_most=1024
        )
        yield Figure("MB added to the driver by that", added)
        yield ratio(
            "opening it, over a 1 MB log", *median_ms(tab, "log", long, short), "ms", at_most=2
        )
