"""A store with a relation column has the edges, seeds and mirrors of one with a type for each relation."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from raygnn import InputError
from raygnn.graph.format import chunks
from raygnn.graph.format.schema import EdgeName
from tests.support.graphs import make_store
from tests.support.seeds import RandomInput, assert_same, outcome
from tests.support.steps import new_steps
from tests.support.triples import both_stores, by_relation, graph_of, mirrors, triples

SLOW = pytest.mark.slow


def assert_alike(column, types):
    assert len(column.manifest.edge_types) < len(types.manifest.edge_types)
    found, expected = by_relation(column), by_relation(types)
    assert list(found) == list(expected)
    for name, edges in expected.items():
        np.testing.assert_allclose(found[name], edges, 1e-5, 1e-5, err_msg=str(name))
    if types.manifest.targets.edges:
        assert mirrors(column.manifest) == mirrors(types.manifest)
        assert column.manifest.targets.edges.symmetric == types.manifest.targets.edges.symmetric
    for split, array in (
        name[:-4].split("/")[1:] for name in types.manifest.files if name.count("/") == 2 and "targets" in name
    ):
        np.testing.assert_allclose(column.seeds(split, array), types.seeds(split, array), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("edge_keys", "graph_keys", "task"),
    [
        ({"reverse": True, "features": "size"}, {}, {"name": "link_prediction"}),
        ({"weight": "mass"}, {"undirected": True}, {"name": "link_prediction", "target": "r00"}),
        pytest.param({"reverse": True, "time": "at"}, {}, {"name": "link_prediction", "history": "all"}, marks=SLOW),
        pytest.param({"source_type": "a", "target_type": "b"}, {}, {"name": "link_prediction"}, marks=SLOW),
        pytest.param(
            {"reverse": True, "features": "size", "label": "grade"},
            {},
            {"name": "edge_classification", "target": "r02"},
            marks=SLOW,
        ),
    ],
)
def test_tables_in_several_files_and_blocks(tmp_path, monkeypatch, edge_keys, graph_keys, task):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 170)
    table, files = triples(relations=6), [tmp_path / f"{at}.csv" for at in range(3)]
    for at, file in enumerate(files):
        table[at::3].to_csv(file, index=False)
    assert_alike(*both_stores(tmp_path, graph_of(files, **edge_keys) | graph_keys, task))


def test_held_out_links_leave_their_relation_and_its_inverse_only(tmp_path):
    table = triples()
    store = make_store(tmp_path, task="link_prediction", **graph_of(table, reverse=True), split={"test": 0.4})
    assert [len(each.columns.relations) for each in store.manifest.edge_types] == [20, 20]
    ids, names = np.array(store.user_ids()).astype(int), [name.relation for name in store.manifest.target_relations]
    edges = {(ids[s], name.relation, ids[t]) for name, rows in by_relation(store).items() for s, t in rows}
    held_out = {
        (ids[s], names[relation], ids[t])
        for (s, t), relation in zip(store.links("test"), store.seeds("test", "relation"), strict=True)
    }
    assert {relation for _, relation, _ in held_out} >= {"r00", "r01", "r02"}
    held_out |= {(t, {"r00": "r01", "r01": "r00"}.get(r, r), s) for s, r, t in held_out}
    kept = set(zip(table.source, table.kind, table.target, strict=True)) - held_out
    assert edges == kept | {(t, f"rev_{r}", s) for s, r, t in kept}


def test_a_copy_of_the_links_is_found_in_the_column_of_another_table(tmp_path):
    other = triples(relations=6, nodes=200)
    links = other[other.kind == "r03"][["source", "target"]]
    tables = {"likes": {"path": links}, "facts": {"path": other, "relation": "kind"}}
    task = {"name": "link_prediction", "target": "likes"}
    column, types = both_stores(tmp_path, {"edge_types": tables, "ignore": ["at"]}, task)
    assert_alike(column, types)
    assert [name.relation for name in mirrors(column.manifest)[0]] == ["likes", "r03"]


def test_a_relation_of_another_table_that_tells_the_label_is_refused(tmp_path):
    rated = triples(nodes=300).drop_duplicates(["source", "target"]).query("source < target")
    other = rated.assign(kind=rated.grade.map("stars{}".format))
    tables = {"rates": {"path": rated, "label": "grade"}, "facts": {"path": other, "relation": "kind"}}
    with pytest.raises(InputError, match=r"follows from whether the same nodes have an edge of .*stars1"):
        make_store(tmp_path, task="edge_classification", edge_types=tables, ignore=["at"], relations="column")


def test_an_edge_type_array(tmp_path):
    table = triples(relations=6)
    arrays = {"edge_index": table[["source", "target"]].to_numpy().T, "edge_type": 3 * table.kind.factorize()[0]}
    stores = [make_store(tmp_path, arrays, task="link_prediction", relations=each) for each in ("column", "types")]
    assert_alike(*stores)
    assert stores[0].manifest.edge_types[0].columns.relations == ["0", "3", "6", "9", "12", "15"]


def test_a_table_with_only_some_reverses_is_stored_as_types(tmp_path):
    table = triples(relations=17).replace({"kind": {"r01": "rev_r00"}})
    with pytest.raises(InputError, match="rev_ edges for only some relations"):
        make_store(tmp_path, task="link_prediction", **graph_of(table, "column", reverse=True))
    store = make_store(tmp_path, task="link_prediction", **graph_of(table, reverse=True))
    assert len(store.manifest.edge_types) == 17 + 15


def _with_relation(value, chunk):
    return replace(chunk, relation=np.full(len(chunk.source), value, np.int16))


def _as_columns(edge_sets):
    def table_of(name):
        return name and EdgeName(name.source, name.table, name.target)

    result = []
    for table in dict.fromkeys(each.name.table for each in edge_sets if each.name.table):
        own = [each for each in edge_sets if each.name.table == table]
        blocks = [block.map(partial(_with_relation, at)) for at, each in enumerate(own) for block in each.blocks]
        columns = replace(own[0].columns, relations=[each.name.relation for each in own])
        names = {"name": table_of(own[0].name), "reverse": table_of(own[0].reverse)}
        result.append(replace(own[0], blocks=blocks, columns=columns, **names))
    return result + [each for each in edge_sets if not each.name.table]


@SLOW
def test_random_inputs_give_the_same_targets_or_the_same_error(tmp_path):
    inputs = (RandomInput(seed, 70) for seed in range(2000, 2070))
    inputs = [each for each in inputs if each.graph.edges[0].name.table]
    assert len(inputs) > 10
    for given in inputs:
        types = given.graph.edges
        expected = outcome(new_steps(tmp_path), given)
        given.graph = replace(given.graph, edges=_as_columns(types))
        found = outcome(new_steps(tmp_path), given)
        for edges in (each for each in given.graph.edges if each.columns.relations and "error" not in expected):
            for part in ("kept", "x"):
                each = [expected.pop(f"{name} {part}") for name in edges.relation_names]
                expected[f"{edges.name} {part}"] = np.concatenate(each)
        for each in (found, expected):
            each["edges"] = "edges" in each and (each["edges"].symmetric, list(map(len, each["edges"].mirrors)))
        assert_same(found, expected, 1e-4)
