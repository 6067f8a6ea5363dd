"""Headless Chromium that reaches only this machine."""

import os
import shutil

from selenium import webdriver

from tests import needs

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --no-proxy-server --window-size=1400,1300"""


def chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    needs.need(program and driver, "a browser", "apt install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in _FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    # Neither the browser nor the page may look up any other host.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
