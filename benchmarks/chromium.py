"""Headless Chromium, for the benchmark and the tests of the pages."""

import os
import shutil
from pathlib import Path

from selenium import webdriver


def installed() -> bool:
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def chromium(profile: Path) -> webdriver.Chrome:
    """A context manager. The console's messages are kept for `get_log("browser")`."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync window-size=1200,1100"
    for flag in (*flags.split(), f"user-data-dir={profile}", *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
