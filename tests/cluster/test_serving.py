"""`raygnn serve` on real Ray Serve."""

import socket
import time

import psutil
import pytest
import requests

import raygnn
from raygnn import InputError
from raygnn.api.serving import serve
from tests.support.scorers import KNOWN, train_people
from tests.support.serving import send_load, served

ROW = {"id": "new", "age": 30, "city": "Oslo", "joined": "2023-05-06", "tags": "a"}


@pytest.mark.slow
def test_replicas_share_the_store_on_loopback_and_survive_a_kill(tmp_path):
    run = train_people(tmp_path)
    scorer, bodies = raygnn.Scorer(run, num_neighbors=[2, 2]), [{"ids": [at, 0]} for at in range(KNOWN)]
    bodies += [{"nodes": [ROW], "edges": [["new", at]]} for at in range(5)]
    with served(run.path, "--replicas", "2", "--num-neighbors", "2,2") as server:
        processes = server.process.children(recursive=True)
        listening = [x.laddr for each in processes for x in each.net_connections() if x.status == psutil.CONN_LISTEN]
        assert [address.ip for address in listening if address.port == server.port] == ["127.0.0.1"]
        for replica in (first := server.replicas()):
            assert any(each.path.startswith(run.result["graph"]["store"]) for each in replica.memory_maps())
        assert requests.get(f"{server.url}/health", timeout=60).json()["version"] == scorer.version
        assert requests.post(f"{server.url}/score", json={"ids": ["x" * 2**21]}, timeout=60).status_code == 413

        load = send_load(server, [(body, scorer.score(**body)) for body in bodies], 300, clients=8, kill_at=100)
        assert (load.wrong, load.lost) == (0, 0)
        deadline = time.monotonic() + 120
        while len({*server.replicas()} - {*first}) != 1:
            assert time.monotonic() < deadline
            time.sleep(0.2)
    assert server.process.returncode == 0
    assert not psutil.wait_procs(processes, 30)[1]


@pytest.mark.without_ray
def test_mistakes_are_reported_before_ray_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"Cannot listen on 127.0.0.1, port {port}"):
            serve({"run": str(tmp_path)}, "127.0.0.1", port)
    with pytest.raises(InputError, match="result"):
        serve({"run": str(tmp_path)}, "127.0.0.1", port)
    with pytest.raises(InputError, match="replica: unknown key"):
        raygnn.serve_app({"run": str(tmp_path), "replica": 2})
