"""The HTTP routes of a scorer, without Ray."""

import json

import pytest
from starlette.testclient import TestClient

import raygnn
from raygnn import InputError
from raygnn.scoring.endpoint import MOST_BYTES, Endpoint, PairsRequest, ScoreRequest
from tests.support.scorers import train_people

ROW = {"id": "new", "age": 30, "city": "Oslo", "joined": "2023-05-06", "tags": "a"}


def client_of(scorer):
    endpoint = Endpoint(scorer)

    async def ask(request):
        return endpoint.answer([request])[0]

    return TestClient(endpoint.app(ask))


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return raygnn.Scorer(train_people(tmp_path_factory.mktemp("nodes")))


@pytest.fixture(scope="module")
def client(scorer):
    return client_of(scorer)


def test_the_routes_give_the_scorers_rows(scorer, client):
    for body in ({"ids": [7, "12"]}, {"nodes": [ROW], "edges": [["new", 7], {"source": 3, "target": "new"}]}):
        assert client.post("/score", json=body).json() == {"predictions": scorer.score(**body)}
    assert client.get("/health").json() == {"status": "ok", "task": "node_classification", "version": scorer.version}
    schema = client.get("/openapi.json").json()
    assert list(schema["paths"]) == ["/score", "/pairs", "/top-k", "/health"]
    assert schema["components"]["schemas"]["PairsRequest"]["properties"]["pairs"]["maxItems"] == 1000


def test_links_with_times(tmp_path):
    scorer = raygnn.Scorer(train_people(tmp_path, task={"name": "link_prediction"}, edges={"time": "at"}))
    client, pairs = client_of(scorer), [[1, 2, "2023-06-01"], [1, 2]]
    assert client.post("/top-k", json={"ids": [1], "k": 3}).json()["predictions"] == scorer.top_k([1], 3)
    first, second = client.post("/pairs", json={"pairs": pairs}).json()["predictions"]
    assert (first["time"], second) == ("2023-06-01T00:00:00", pytest.approx(scorer.score_pairs(pairs[1:])[0]))


def test_a_batch_shares_one_pass_and_keeps_mistakes_apart(scorer, monkeypatch):
    endpoint, calls, score = Endpoint(scorer), [], scorer.score
    monkeypatch.setattr(scorer, "score", lambda **keys: calls.append(keys["ids"]) or score(**keys))
    requests = [
        ScoreRequest(ids=[1, 2]),
        ScoreRequest(nodes=[ROW]),
        PairsRequest(pairs=[[1, 2]]),
        ScoreRequest(ids=[3]),
    ]
    first, new, refused, last = endpoint.answer(requests)
    assert calls == [[1, 2, 3], None]
    assert [[row["id"] for row in rows] for rows in (first, new, last)] == [[1, 2], ["new"], [3]]
    assert isinstance(refused, InputError)
    good, bad = endpoint.answer([ScoreRequest(ids=[3]), ScoreRequest(ids=[999])])
    assert good == score([3]) and str(bad).startswith("ids[0]: the graph has no")


@pytest.mark.parametrize(
    ("route", "body", "status", "field"),
    [
        ("/score", {"ids": [1, 999]}, 422, "ids[1]"),
        ("/score", {"ids": [[1]]}, 422, "ids[0]"),
        ("/score", {"ids": 7}, 422, "ids"),
        ("/score", {"id": [7]}, 422, "id"),
        ("/score", {}, 422, "ids"),
        ("/score", {"ids": [1] * 1001}, 422, "ids"),
        ("/score", {"ids": ["\ud800"]}, 422, "ids[0]"),
        ("/score", {"ids": [float("nan")]}, 422, "ids[0]"),
        ("/score", {"nodes": [ROW | {"age": "old"}]}, 422, "nodes[0].age"),
        ("/score", {"nodes": [ROW | {"age": 10**400}]}, 422, "nodes[0].age"),
        ("/score", {"nodes": [ROW | {"joined": True}]}, 422, "nodes[0].joined"),
        ("/score", {"nodes": [ROW | {"tags": [{"a": 1}]}]}, 422, "nodes[0].tags"),
        ("/score", {"nodes": 3}, 422, "nodes"),
        ("/score", {"nodes": {"node": [{}] * 1001}}, 422, "nodes"),
        ("/score", {"ids": [1], "edges": [[1, 2]] * 10_001}, 422, "edges"),
        ("/score", {"ids": [1], "edges": {"likes": [[1, 2]]}}, 422, "edges"),
        ("/score", {"ids": ["x" * MOST_BYTES]}, 413, "body"),
        ("/score", b"{ids: [1]}", 422, "body"),
        ("/score", b"[1]", 422, "body"),
        ("/score", b"[" * 100_000, 400, "body"),
        ("/pairs", {"pairs": [[1, 2]]}, 422, "pairs"),
        ("/top-k", {"ids": [1], "k": 0}, 422, "k"),
        ("/scores", {}, 404, "path"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_names_its_field(client, route, body, status, field):
    content = body if isinstance(body, bytes) else json.dumps(body)
    answer = client.post(route, content=content, headers={"content-type": "application/json"})
    assert (answer.status_code, answer.json()["field"]) == (status, field)
    assert len(answer.content) < 500
