"""The system's Chromium, which talks to nothing but the pages that it is sent to."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # emulating one costs more than drawing without

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


def chromium_path():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path(), args=_QUIET + _NO_GPU)


def panel(page, name):
    return page.get_by_role("region", name=name, exact=True)
