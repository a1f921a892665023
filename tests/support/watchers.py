"""A real browser and a real Prometheus, which talk to loopback only."""

import json
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.clusters import TOKEN, free_port

CLUSTERS = Path(__file__).parents[2] / "clusters"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


class Tab:
    """It notes the console's errors, and refuses and notes any request for an address other than `allowed`."""

    def __init__(self, browser, allowed):
        self.page, self.errors, self.refused = browser.new_page(viewport={"width": 1100, "height": 800}), [], []
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.route(lambda url: not url.startswith(allowed), self._refuse)

    def _refuse(self, route):
        self.refused.append(route.request.url)
        route.abort()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=quiet)


@contextmanager
def prometheus(cluster, folder):
    """It has the published configuration, with this cluster's two paths. Yield a function that asks its API."""
    (token := folder / "token").write_text(TOKEN)
    text = (CLUSTERS / "prometheus.yml").read_text().replace("[/tmp/", f"[{cluster.settings['RAY_TMPDIR']}/")
    (folder / "prometheus.yml").write_text(text.replace("/etc/prometheus/ray_auth_token", str(token)))
    address, opener = f"127.0.0.1:{free_port()}", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def ask(query):
        with opener.open(
            f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}", timeout=30
        ) as reply:
            return json.load(reply)["data"]["result"]

    with (folder / "prometheus.log").open("w") as log:
        process = subprocess.Popen([program("prometheus"), *options], cwd=folder, stdout=log, stderr=log)
    try:
        yield ask
    finally:
        process.kill()
        process.wait(30)
