"""JupyterLab as `workbench lab` starts it, and headless Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import psutil
import pytest

KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}


def write_notebook(path, *sources):
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)), metadata=KERNEL), path)
    return path


def screenshot(page, name):
    """Kept in WORKBENCH_SCREENSHOTS, if that is set."""
    if folder := os.environ.get("WORKBENCH_SCREENSHOTS"):
        page.wait_for_timeout(1000)
        page.screenshot(path=f"{folder}/{name}.png")


@contextmanager
def chromium(height=1300, width=1280):
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--disable-quic", "--enable-unsafe-swiftshader"]
        )
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


@contextmanager
def jupyterlab(folder, theme="Light"):
    """Yields the server's process, and a function from a notebook's path to its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    private = {f"JUPYTER{name}_DIR": str(folder / "jupyter" / name) for name in ("_CONFIG", "_RUNTIME", "_DATA")}
    chosen = folder / "jupyter/_CONFIG/lab/user-settings/@jupyterlab/apputils-extension/themes.jupyterlab-settings"
    chosen.parent.mkdir(parents=True)
    chosen.write_text(json.dumps({"theme": f"JupyterLab {theme}"}))
    chosen.with_name("notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    settings = os.environ | private | {"JUPYTER_PORT": str(port), "JUPYTER_TOKEN": token, "BROWSER": "true"}
    with (folder / "server.log").open("w") as log:
        server = psutil.Popen(
            [sys.executable, "-m", "workbench", "lab", folder], env=settings, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        assert server.poll() is None, (folder / "server.log").read_text()
        yield server, lambda path: f"http://127.0.0.1:{port}/lab/tree/{path}?token={token}"
    finally:
        server.terminate()
        server.wait(60)


def choose(page, menu, command):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(f'.lm-Menu-item[data-command="{command}"]').click()


def run_all_cells(page):
    page.get_by_text("| Idle").wait_for()
    choose(page, "Run", "runmenu:run-all")


def press(panel, name):
    panel.get_by_role("button", name=name, exact=True).click()


def save_notebook(page):
    with page.expect_response(lambda x: x.request.method == "PUT" and "/api/contents/" in x.url):
        choose(page, "File", "docmanager:save")


def restart_kernel(page):
    choose(page, "Kernel", "kernelmenu:restart")
    with page.expect_response(lambda x: "/restart" in x.url):
        page.locator(".jp-Dialog .jp-mod-accept").click()


def in_view(element):
    """Whether the middle of the element is on the screen, with nothing over it."""
    return element.evaluate("""x => {
        const box = x.getBoundingClientRect();
        return x.contains(document.elementFromPoint(box.x + Math.min(box.width / 2, 20), box.y + box.height / 2));
    }""")
