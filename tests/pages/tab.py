"""A browser tab on the pages. Set FETCH_ML_TEST_SCREENSHOTS to a folder to keep pictures."""

import os
from contextlib import contextmanager
from pathlib import Path

from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By

from tests.lab import until

WAIT_S = 30
DESKTOP, PHONE = (1280, 800), (390, 800)


class Tab:
    def __init__(self, browser, url):
        self.browser, self.url, self.run = browser, url, browser.execute_script

    def load(self, address):
        """As a new visit, even if only the part after `#` differs."""
        self.browser.get("about:blank")
        self.browser.get(address)

    def open(self, page, *texts):
        """Goes there as a link would, and returns once the last page has gone."""
        script = """const [address, done] = arguments;
            addEventListener("hashchange", () => done(), {once: true});
            if (location.href === new URL(address).href) dispatchEvent(new Event("hashchange"));
            else location.href = address;"""
        self.browser.execute_async_script(script, f"{self.url}/ui/#/{page}")
        return self.shows(*texts)

    def page(self):
        return self.browser.current_url.partition("#/")[2]

    def text(self, selector="body"):
        return self.run("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText)"
        return self.run(script, selector)

    def rows(self, table):
        """Each row's cells by their columns' names."""
        script = """return [...document.querySelectorAll(arguments[0])].map((row) =>
            Object.fromEntries([...row.cells].map((cell) => [cell.dataset.label, cell.innerText])))"""
        return self.run(script, f"table[aria-label='{table}'] tbody tr")

    def until(self, check):
        return until(check, WAIT_S, self.text)

    def shows(self, *texts):
        """Waits until nothing is loading and all of the texts are there. Returns the whole text."""
        self.until(lambda: not self.texts("[aria-busy]") and all(t in self.text() for t in texts))
        return self.text()

    def find(self, selector):
        return self.until(lambda: self.browser.find_elements(By.CSS_SELECTOR, selector))[0]

    def click(self, text):
        """The link, button or summary with this text."""
        path = f'//*[self::a or self::button or self::summary][normalize-space() = "{text}"]'

        def clicked():
            try:
                for element in self.browser.find_elements(By.XPATH, path)[:1]:
                    return element.click() or True
            except StaleElementReferenceException:
                return False

        self.until(clicked)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def focused(self):
        return self.browser.switch_to.active_element

    def refresh_now(self):
        """As when the user comes back to the tab."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")

    @contextmanager
    def offline(self):
        self.browser.set_network_conditions(offline=True, latency=0, throughput=-1)
        try:
            yield
        finally:
            self.browser.delete_network_conditions()

    def emulate(self, size=DESKTOP, scheme="light"):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def screenshot(self, name):
        if folder := os.environ.get("FETCH_ML_TEST_SCREENSHOTS"):
            self.browser.save_screenshot(Path(folder, f"{name}.png"))

    def errors(self):
        """Exceptions and breaches of the content policy since the last call. Refusals are neither."""
        entries = self.browser.get_log("browser")
        return [entry["message"] for entry in entries if entry["source"] != "network"]
