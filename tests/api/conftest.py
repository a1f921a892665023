import threading

import pytest

from raygnn.runtime.ray import internals
from tests.support.clusters import TOKEN
from tests.support.mock_dashboard import MockDashboard


@pytest.fixture
def dashboard(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    internals.forget_token()
    with MockDashboard(tmp_path / "head") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    internals.forget_token()
