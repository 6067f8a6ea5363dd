"""Ray's dashboard in a real browser. Set FETCH_ML_TEST_SCREENSHOTS to a folder to keep pictures."""

import json
import os
from pathlib import Path

import pytest
from selenium.webdriver.common.by import By

from tests.browser import chromium
from tests.lab import python, until

pytestmark = pytest.mark.slow


class Dashboard:
    def __init__(self, browser, url):
        self._browser, self._url = browser, url

    def text(self):
        return self._browser.find_element(By.TAG_NAME, "body").text

    def open_tab(self, name):
        self._browser.find_element(By.XPATH, f"//button[.='{name}']").click()

    def sign_in(self, token):
        self._browser.get(self._url)
        (field,) = until(lambda: self._browser.find_elements(By.CSS_SELECTOR, "[type=password]"))
        field.send_keys(token + "\n")
        until(lambda: not self._browser.find_elements(By.CSS_SELECTOR, "[type=password]"))

    def shows(self, name, page, *texts):
        """Opens the page and waits until it has all of the texts. Returns its whole text."""

        def loaded_again():
            self._browser.get("about:blank")
            self._browser.get(f"{self._url}/#/{page}")
            try:
                return until(lambda: all(text in self.text() for text in texts), 8)
            except AssertionError:
                return False

        try:
            until(loaded_again, 30, what=self.text)
        finally:
            if folder := os.environ.get("FETCH_ML_TEST_SCREENSHOTS"):
                self._browser.save_screenshot(Path(folder, f"{name}.png"))
        return self.text()


@pytest.fixture(scope="module")
def dashboard(shared_lab):
    with chromium() as browser:
        opened = Dashboard(browser, shared_lab.client.status()["dashboard_url"])
        opened.sign_in((shared_lab.folder / "ray-token").read_text().strip())
        yield opened


def page_of(job):
    return f"actors/{job.manifest().attempts[-1].actor_id}"


def test_the_drivers_page_shows_the_queue_with_each_reason(lab, dashboard):
    running = lab.hold(resources={"gpus": 2})
    waiting = lab.submit("true", name="second", resources={"gpus": 1})
    follower = lab.submit("true", name="third", after=running.id)
    lab.waits_for(waiting, "1 GPU")
    listing = lab.ray(
        "list", "actors", "--format=json", "--filter=name=driver", "--filter=state=ALIVE"
    )
    (driver,) = json.loads(listing.stdout)
    reasons = waiting.manifest().message, follower.manifest().message
    dashboard.shows(
        "queue", f"actors/{driver['actor_id']}", "1 running, 2 waiting", waiting.id, *reasons
    )
    assert dashboard.text().count("The queue now") == 1
    dashboard.open_tab("stdout")
    until(lambda: "the driver serves" in dashboard.text(), 20, dashboard.text)


def test_each_actors_page_and_log_end_with_the_jobs_outcome(lab, dashboard):
    hog = python("import time\nprint('last line')\nheld = b'x' * 2**29\ntime.sleep(60)")
    jobs = {
        "succeeded": lab.submit("echo last line"),
        "ended (out_of_memory)": lab.submit(hog, resources={"memory": "128MB"}),
        "ended (timeout)": lab.submit("echo last line; sleep 600", timeout=1),
    }
    for outcome, job in jobs.items():
        job.wait(60)
        words = f"job {job.id}, attempt 1, {outcome}"
        text = dashboard.shows(outcome, page_of(job), f"[fetchml: {words}", "DEAD")
        assert text.index("last line") < text.index(f"[fetchml: {words}")
        assert text.count(words) == 2
        assert "ray.kill" not in text


def test_the_actors_title_names_the_card(lab, dashboard):
    first, second = lab.hold(resources={"gpus": 1}), lab.hold(name="half", resources={"gpus": 0.5})
    (whole,), (half,) = (job.manifest().attempts[0].gpus for job in (first, second))
    dashboard.shows("card", page_of(second), f"half ({second.id})", f"0.5 of GPU {half.index}")
    dashboard.shows("actors", "actors", f"GPU {whole.index} ({whole.model})")
