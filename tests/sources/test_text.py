"""The encodings `words` and `text`, and hashed categories."""

import shutil
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

import raygnn
from raygnn import InputError
from raygnn.sources.text.hashing import hashed_words
from tests.support.databases import LOCAL
from tests.support.graphs import make_store
from tests.support.scorers import assert_same
from tests.support.tables import notes

TOPICS = {"pets": "cat dog kitten puppy fur paw leash", "money": "bank loan stock price debt tax wage"}


def reviews(count=60, seed=0):
    random = np.random.default_rng(seed)
    label = random.choice(list(TOPICS), count)
    body = [" ".join(random.choice(TOPICS[each].split(), 6)) + "." for each in label]
    return pd.DataFrame({"id": range(count), "body": body, "label": label})


def graph_of(nodes, feature, **edges):
    ring = pd.DataFrame({"source": nodes["id"], "target": np.roll(nodes["id"], 1)})
    return {"nodes": {"path": nodes, "features": [feature]}, "edges": {"path": ring} | edges}


def train(folder, feature, **keys):
    job = {"graph": graph_of(reviews(), feature), "training": {"epochs": 20, "lr": 0.02}, "model": {"hidden": 16}}
    return raygnn.train(job, output=folder / "run", resources=LOCAL, **keys)


def words(*texts):
    return hashed_words(pa.array(texts, pa.string()), 2**20)


def test_words_have_the_products_of_a_bag_of_words():
    texts = [*reviews()["body"], "The CAT's tax, the cat."]
    bags = normalize(CountVectorizer(binary=True, token_pattern=r"[a-z]+").fit_transform(texts))
    np.testing.assert_allclose((words(*texts) @ words(*texts).T).toarray(), (bags @ bags.T).toarray(), atol=1e-6)


def test_the_hash_of_a_word_never_changes():
    """Saved models depend on it. These are XXH3's published values for `a` and `abc`."""
    assert words("A, abc").indices.tolist() == sorted(each % 2**20 for each in (0xE6C632B61E964E1F, 0x78AF5F94892F3950))


@pytest.mark.parametrize(
    ("text", "alike", "unlike"),
    [
        ("Большой кот", "кот спит", "собака лает"),
        ("बड़ी बिल्ली", "बिल्ली सोती", "बड़ा कुत्ता"),
        ("قطة كبيرة", "قطة نائمة", "كلب صغير"),
        ("机器学习很有趣", "我喜欢学习", "今天下雨"),
        ("แมวกินปลา", "ปลาว่ายน้ำ", "สุข"),
        ("고양이가 잔다", "고양이를 봤어", "비 온 날"),
    ],
)
def test_words_in_other_scripts(text, alike, unlike):
    products = (words(text) @ words(alike, unlike).T).toarray()[0]
    assert products[0] > 0.1 and products[1] == 0


def test_case_and_unicode_form_do_not_count():
    forms = "Straße ΟΔΟΣ café ｗｉｄｅ", unicodedata.normalize("NFD", "STRASSE\r\nοδος CAFÉ wide!")  # noqa: RUF001
    assert words(forms[0]).indices.tolist() == words(forms[1]).indices.tolist()
    assert words(None, "", "?!").nnz == 0


def test_free_text_gets_words_by_default_and_stays_sparse(tmp_path):
    nodes = reviews()
    nodes.loc[[0, 1], "body"] = None, "N/A"
    store = make_store(tmp_path, **graph_of(nodes, "body"))
    assert store.manifest.node_types[0].features.layout == "sparse"
    assert np.square(store.x()).sum(axis=1) == pytest.approx([0, 0] + [1] * 58)
    assert "The words in 'body' were hashed" in notes(store)


def test_words_are_applied_unchanged_in_prediction(tmp_path):
    run = train(tmp_path, {"column": "body", "encoding": "words", "width": 500})
    other = reviews(200, seed=1)
    scores = raygnn.predict(run, graph=graph_of(other, "body"), output=tmp_path / "scores").to_pandas()
    assert (scores.sort_values("id")["prediction"].to_numpy() == other["label"]).mean() > 0.9
    with pytest.raises(InputError, match="'body' has another width than the model was trained with"):
        graph = graph_of(other, {"column": "body", "encoding": "words", "width": 64})
        raygnn.predict(run, graph=graph, output=tmp_path / "other")


def test_words_on_edges(tmp_path):
    nodes = reviews()
    edges = pd.DataFrame({"source": nodes["id"], "target": 0, "note": nodes["body"]})
    graph = graph_of(nodes.assign(size=1), "size", path=edges, features={"column": "note", "encoding": "words"})
    attr = [edge[3] for edge in make_store(tmp_path, **graph).edges(0, "edge_attr")]
    np.testing.assert_array_equal(attr, hashed_words(pa.array(nodes["body"], pa.string()), 128).toarray())


def test_very_many_categories_are_hashed(tmp_path):
    shops = [f"shop{at % 12_000}" for at in range(24_000)]
    nodes = pd.DataFrame({"id": range(24_003), "shop": [*shops, "SHOP7", None, "NULL"], "label": np.arange(24_003) % 7})
    store = make_store(tmp_path, **graph_of(nodes, "shop"))
    indptr, column = (np.load(store.path / f"parts/0/nodes/0/x_{name}.npy") for name in ("indptr", "column"))
    rows = [tuple(each) for each in np.split(column, indptr[1:-1])]
    assert rows[:12_000] == rows[12_000:24_000] and rows[24_000:] == [rows[7], (), ()]
    assert len(set(rows[:12_000])) > 11_980


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"column": "id", "encoding": "words"}, "'id' is int64, and encoding: words is for text"),
        ({"column": "body", "encoding": "words", "scale": "log"}, "scale: does not apply to encoding: words"),
        ({"column": "body", "model": "any"}, "model: goes with encoding: text"),
        ({"column": "body", "encoding": "text", "width": 3}, "width: applies only to"),
        ({"column": "body", "encoding": "text", "model": "./nowhere"}, "nowhere is not a folder with weights"),
        ({"column": "body", "encoding": "text", "model": "nobody/nothing"}, "'nobody/nothing' cannot be fetched"),
    ],
)
def test_mistakes(tmp_path, feature, message):
    with pytest.raises(InputError, match=message):
        make_store(tmp_path, **graph_of(reviews(), feature))


@pytest.mark.slow
def test_text_equals_the_librarys_embeddings(tmp_path, text_model, monkeypatch):
    from sentence_transformers import SentenceTransformer

    monkeypatch.setattr("raygnn.sources.tables.features._TEXTS_PER_TASK", 16)
    monkeypatch.setattr("raygnn.graph.dataflow.steps.PROGRESS_PERIOD_S", 0)
    nodes, said = reviews(), []
    monkeypatch.setattr("raygnn.api.partitioning.print", said.append, raising=False)
    nodes.loc[3, "body"] = None
    x = make_store(tmp_path, **graph_of(nodes, {"column": "body", "encoding": "text"})).x()
    expected = SentenceTransformer(str(text_model), device="cpu").encode(nodes["body"].fillna("").tolist())
    np.testing.assert_allclose(x, expected * nodes[["body"]].notna().to_numpy(), atol=1e-5)
    assert "embedding the text, 3 of 4 tasks done" in " ".join(said)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_run_keeps_its_text_model(tmp_path, text_model, place, request):
    folder = shutil.copytree(text_model, tmp_path / "encoder")
    feature, output = {"column": "body", "encoding": "text", "model": str(folder)}, tmp_path / "run"
    output = str(request.getfixturevalue("bucket")) if place == "bucket" else output
    job = {"graph": graph_of(reviews(), feature), "training": {"epochs": 20, "lr": 0.02}, "model": {"hidden": 16}}
    run = raygnn.train(job, output=output, resources=LOCAL)
    (folder / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 384, "pooling_mode_cls_token": true}')
    with pytest.raises(InputError, match="has another model than the model was trained with"):
        raygnn.predict(run, graph=graph_of(reviews(), feature), output=tmp_path / "refused")
    shutil.rmtree(folder)
    again = raygnn.predict(run.path, graph=graph_of(reviews(), feature), output=tmp_path / "scores")
    assert_same(run.predictions.to_pandas(), again, without=["split"])
    rows = [{"id": "a", "body": "My hamster sleeps"}, {"id": "b", "body": "Interest rates rose"}]
    assert [row["prediction"] for row in raygnn.Scorer(run.path).score(nodes=rows)] == ["pets", "money"]
