"""A small knowledge graph, and its stores with the relations as a column or as types."""

import numpy as np
import pandas as pd

from tests.support.graphs import make_store


def triples(relations=20, nodes=40, rows=500, seed=0):
    """Some pairs have several relations, `r01` is the inverse of `r00`, `r02` is symmetric, and some rows repeat."""
    random = np.random.default_rng(seed)
    source, target = random.integers(nodes, size=(2, rows))
    relation = random.choice(np.delete(np.arange(relations), 1), rows)
    relation[:60] = np.repeat([0, 2], 30)
    source[-80:], target[-80:] = source[:80], target[:80]
    table = pd.DataFrame({"source": source, "target": target, "kind": relation, "at": random.integers(99, size=rows)})
    back = table[table.kind.isin([0, 2])].rename(columns={"source": "target", "target": "source"})
    table = pd.concat([table, back.replace({"kind": {0: 1}}), table[100:110]]).sample(frac=1, random_state=seed)
    table = table.assign(kind=table.kind.map("r{:02}".format), mass=1 + random.random(len(table)))
    return table.assign(size=100 * random.random(len(table)), grade=random.integers(3, size=len(table)))


def graph_of(table, layout="auto", **keys):
    """`keys` are those of the edge table."""
    return {"edges": {"path": table, "relation": "kind", **keys}, "ignore": ["at"], "relations": layout}


def both_stores(folder, graph, task="link_prediction", partitions=2):
    """Return the store with a column, and that with types."""
    layouts = "column", "types"
    return [make_store(folder, None, partitions, task=task, **graph | {"relations": each}) for each in layouts]


def by_relation(store):
    """Return the sorted edges of each relation, with all that they carry."""
    found = {}
    for at, (kind, names) in enumerate(zip(store.manifest.edge_types, store.manifest.relation_names, strict=True)):
        columns = kind.columns
        arrays = ["time"] * bool(columns.time) + ["weight"] * columns.weight + ["edge_attr"] * bool(columns.width)
        rows = np.column_stack([*store.ends(at), *(store.edge_array(at, name) for name in arrays)])
        relation = store.edge_array(at, "relation") if columns.relations else np.zeros(len(rows))
        found |= {name: rows[relation == value] for value, name in enumerate(names)}
    return {name: rows[np.lexsort(rows.T[::-1])] for name, rows in found.items()}


def mirrors(manifest):
    edges, names = manifest.targets.edges, manifest.relation_names
    return [[names[at][value] for at, value in edges.places(each)] for each in range(edges.relation_count)]
