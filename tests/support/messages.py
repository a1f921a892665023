"""A table of messages with times, for link prediction on a temporal graph."""

import numpy as np
import pandas as pd

from raygnn.sampling.ages import AGE_WIDTH
from tests.support.graphs import make_store

USERS, VAL_FROM, TEST_FROM = 30, 100, 130
TASK = {"name": "link_prediction", "history": "all"}


def events(count, start, stop, seed):
    """Messages that recur, since each user writes to only a few others. Many share a time."""
    random = np.random.default_rng(seed)
    source = np.arange(count) % USERS
    table = {"source": source, "target": (source + random.integers(1, 6, count) ** 2) % USERS}
    table |= {"time": random.integers(start, stop, count), "amount": 1 + 9 * random.random(count)}
    return pd.DataFrame(table).drop_duplicates(["source", "target", "time"])


def with_split(train, val, test):
    parts = {"train": train, "val": val, "test": test}
    table = pd.concat([each.assign(split=name) for name, each in parts.items()], ignore_index=True)
    return table.drop_duplicates(["source", "target", "time"])


EVENTS = with_split(events(300, 0, VAL_FROM, 0), events(90, VAL_FROM, TEST_FROM, 1), events(90, TEST_FROM, 160, 2))


def graph_of(table, **edges):
    nodes = {"path": pd.DataFrame({"id": range(USERS)})}
    return {"nodes": nodes, "edges": {"path": table, "time": "time", **edges}, "split": {"column": "split"}}


def store_of(folder, table, partitions=2, task=TASK, **edges):
    return make_store(folder, None, partitions, task=task, **graph_of(table, **edges))


def encoded(ages, table=EVENTS):
    span = table.time[table.split == "train"].max() - table.time.min()
    scales = np.geomspace(min(1, span / 100), span, AGE_WIDTH)
    return scales / (scales + np.asarray(ages, float)[:, None])
