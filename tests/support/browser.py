"""A real headless browser, for selenium.

Chromium or Firefox is taken from PATH if its driver is there too. Otherwise Firefox is fetched once from
conda-forge, with the libraries that a bare machine lacks. Nothing here needs root.
"""

import contextlib
import os
import shutil
import sys

from selenium import webdriver
from support.models import shared_cache

from podlease.programs import fetch_program

_CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# geckodriver turns updates and telemetry off itself. With no look-ups, only 127.0.0.1 is left to reach.
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    # Each further process costs a second of CPU.
    "dom.ipc.processPrelaunch.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.newtab.preload": False,
}
_LINUX_LIBRARIES = [
    *("gtk3", "alsa-lib", "dbus"),
    *(f"xorg-libx{name}" for name in ("composite", "cursor", "damage", "i", "randr")),
]


@contextlib.contextmanager
def open_browser(folder, *, scripts=True, dark=False):
    """Its profile goes in `folder`, and what it downloads in `folder / "downloads"`."""
    # selenium is given both programs' paths, so its own downloader has nothing to do.
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    (folder / "downloads").mkdir(parents=True)
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium and (driver := shutil.which("chromedriver")):
        browser = _chromium(chromium, driver, folder, scripts, dark)
    else:
        browser = _firefox(folder, scripts, dark)
    try:
        yield browser
    finally:
        browser.quit()


def _chromium(program, driver, folder, scripts, dark):
    options = webdriver.ChromeOptions()
    options.accept_insecure_certs = True  # A test's proxy makes its own certificate.
    options.binary_location = program
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*_CHROMIUM_FLAGS, f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * as_root):
        options.add_argument(flag)
    preferences = {
        "download.default_directory": str(folder / "downloads"),
        "profile.managed_default_content_settings.javascript": 1 if scripts else 2,
    }
    options.add_experimental_option("prefs", preferences)
    options.add_argument(f"--blink-settings=preferredColorScheme={0 if dark else 1}")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def _firefox(folder, scripts, dark):
    options = webdriver.FirefoxOptions()
    options.accept_insecure_certs = True
    env = {**os.environ, "HOME": str(folder), "MOZ_CRASHREPORTER_DISABLE": "1"}
    program, driver = shutil.which("firefox"), shutil.which("geckodriver")
    if not (program and driver):
        packages = ["firefox", "geckodriver", *(_LINUX_LIBRARIES if sys.platform == "linux" else ())]
        program = fetch_program("firefox", packages, shared_cache())
        driver = program.with_name("geckodriver")
        env["LD_LIBRARY_PATH"] = str(program.parents[1] / "lib")
    options.binary_location = str(program)
    options.add_argument("--headless")
    preferences = {
        **_FIREFOX_PREFERENCES,
        "browser.download.dir": str(folder / "downloads"),
        "javascript.enabled": scripts,
        "layout.css.prefers-color-scheme.content-override": 0 if dark else 1,
    }
    for name, value in preferences.items():
        options.set_preference(name, value)
    service = webdriver.FirefoxService(str(driver), service_args=["--profile-root", str(folder)], env=env)
    return webdriver.Firefox(options, service)
