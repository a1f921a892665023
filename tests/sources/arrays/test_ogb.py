"""Folders in the layout of OGB's node data sets."""

import numpy as np
import pytest

from raygnn import InputError
from tests.support.graphs import make_store, untidy_graph


def ogb_folder(folder, graph, binary=False):
    y = np.where(graph["y"] < 0, np.nan, graph["y"])[:, None]
    (folder / "raw").mkdir(parents=True)
    (folder / "split/time").mkdir(parents=True)
    for name in ("train", "val", "test"):
        np.savetxt(folder / f"split/time/{name.replace('val', 'valid')}.csv.gz", graph[f"{name}_idx"], "%d")
    if binary:
        np.savez_compressed(folder / "raw/data.npz", edge_index=graph["edge_index"], node_feat=graph["x"])
        np.savez_compressed(folder / "raw/node-label.npz", node_label=y)
        return folder
    for name, array in (("edge", graph["edge_index"].T), ("node-feat", graph["x"]), ("node-label", y)):
        np.savetxt(folder / f"raw/{name}.csv.gz", array, "%.9g", ",")
    return folder


@pytest.mark.parametrize("binary", [False, True])
def test_an_ogb_folder_gives_the_same_store_as_its_arrays(tmp_path, binary):
    graph = untidy_graph()
    ours, expected = make_store(tmp_path, ogb=ogb_folder(tmp_path / "ogb", graph, binary)), make_store(tmp_path, graph)
    assert ours.edges() == expected.edges()
    np.testing.assert_array_equal(ours.x(), graph["x"])
    assert all(ours.split(name) == expected.split(name) for name in ("train", "val", "test", "other"))


def test_a_damaged_folder_is_refused_and_the_file_is_named(tmp_path):
    folder = ogb_folder(tmp_path / "ogb", untidy_graph())
    edges = folder / "raw/edge.csv.gz"
    edges.write_bytes(edges.read_bytes()[:200])
    with pytest.raises(InputError, match=r"edge.csv.gz is not gzipped rows of numbers"):
        make_store(tmp_path, ogb=folder)
    (folder / "raw/node-label.csv.gz").unlink()
    with pytest.raises(InputError, match=r"graph.ogb: there is no file .*node-label.csv.gz"):
        make_store(tmp_path, ogb=folder)
    with pytest.raises(InputError, match="holds raw/ and split/"):
        make_store(tmp_path, ogb=tmp_path)


@pytest.mark.parametrize(
    ("name", "split", "keys", "has_inverses"),
    [
        ("ogbn_products", "random", {}, True),
        ("renamed", "sales_ranking", {}, True),
        ("renamed", "species", {}, True),
        ("ogbn_arxiv", "time", {}, False),
        ("ogbn_products", "sales_ranking", {"undirected": False}, False),
    ],
)
def test_inverse_edges_are_appended_where_ogbs_reader_does_so(tmp_path, name, split, keys, has_inverses):
    graph = untidy_graph()
    folder = ogb_folder(tmp_path / name, graph)
    (folder / "split/time").rename(folder / "split" / split)
    pairs = graph["edge_index"].T.tolist()
    expected = pairs + [pair[::-1] for pair in pairs] * has_inverses
    assert sorted(ends for _, *ends in make_store(tmp_path, ogb=folder, **keys).edges()) == sorted(expected)


def test_years_are_times_only_for_a_split_by_time(tmp_path):
    folder, years = ogb_folder(tmp_path / "ogb", untidy_graph()), 2010 + np.arange(90) % 10
    np.savetxt(folder / "raw/node_year.csv.gz", years, "%d")
    assert not make_store(tmp_path, ogb=folder).manifest.is_timed
    test = make_store(tmp_path, ogb=folder, split={"test_from": 2018}).split("test")
    assert set(years[list(test)]) == {2018, 2019}


def test_a_pickled_split_of_links_is_not_silently_ignored(tmp_path):
    folder = ogb_folder(tmp_path / "ogb", untidy_graph())
    (folder / "split/time/test.pt").touch()
    with pytest.raises(InputError, match="is pickled"):
        make_store(tmp_path, ogb=folder, task="link_prediction")
    assert make_store(tmp_path, ogb=folder, task="link_prediction", split={"test": 0.1}).links("test")
