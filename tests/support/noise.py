"""Tables whose labels are noise."""

import numpy as np
import pandas as pd

from tests.support.graphs import make_store

SPLITS = ("train", "val", "test")


def noise_tables(nodes=120, edges=240, seed=0):
    """Return nodes with `a`, `b` and `label`, and edges with `size` and `label`. No two edges join the same nodes."""
    random = np.random.default_rng(seed)
    of_nodes = {"id": range(nodes), "a": random.normal(size=nodes), "b": random.normal(size=nodes)}
    source, target = random.permutation(np.column_stack(np.triu_indices(nodes, 1)))[:edges].T
    of_edges = {"source": source, "target": target, "size": random.random(edges)}
    return [pd.DataFrame(each).assign(label=lambda t: random.integers(2, size=len(t))) for each in (of_nodes, of_edges)]


def split_words(rows, seed=0):
    return np.random.default_rng(seed).choice(SPLITS, rows, p=[0.5, 0.2, 0.3])


def as_files(folder, value):
    """Return a job's keys with each DataFrame in them written to a CSV file."""
    if isinstance(value, pd.DataFrame):
        value.to_csv(path := folder / f"table-{len(list(folder.iterdir()))}.csv", index=False)
        return path
    if isinstance(value, dict):
        return {key: as_files(folder, each) for key, each in value.items()}
    return [as_files(folder, each) for each in value] if isinstance(value, list) else value


def store_of(folder, **keys):
    return make_store(folder, **as_files(folder, keys))


def splits_by_row(store):
    rows = {row: split for split in (*SPLITS, "other") for row in store.seeds(split, "row").tolist()}
    return [rows[row] for row in range(len(rows))]
