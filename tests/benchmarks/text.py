"""The encodings `words` and `text` on Cora's abstracts, beside their libraries' features in plain PyG. No Ray.

Both sides train GraphSAGE on the whole graph, on the same splits, and report the test accuracy of the best validation
epoch. Usage: python -m tests.benchmarks.text [words] [text]
"""

import os
import time
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import HashingVectorizer
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected

import raygnn
from raygnn.sources.text.models import folder_of
from raygnn.spec.tables import TEXT_MODEL
from tests.benchmarks.example_jobs import run_parts

SEEDS, EPOCHS, WIDTH = range(5), 100, 8192


def _tables():
    folder = Path(os.environ["RAYGNN_TEST_DATA"], "cora-abstracts")
    abstracts, labels = ((folder / name).read_text().splitlines() for name in ("data.txt", "group.txt"))
    nodes = pd.DataFrame({"id": range(len(abstracts)), "abstract": abstracts, "label": [x.strip() for x in labels]})
    return nodes, pd.read_csv(folder / "graph.txt", sep="\t", names=["source", "target"])


def _library_features(encoding, texts):
    if encoding == "words":
        return HashingVectorizer(n_features=WIDTH, binary=True, alternate_sign=False).transform(texts).toarray()
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder_of(TEXT_MODEL)), device="cpu").encode(texts.tolist())


def _plain_pyg(x, edge_index, y, split, seed):
    torch.manual_seed(seed)
    model, best = GraphSAGE(x.shape[1], 64, 2, int(y.max()) + 1, dropout=0.5), (-1, 0)
    optimizer, masks = (
        torch.optim.Adam(model.parameters(), 0.01),
        [torch.tensor(split == s) for s in ("train", "val", "test")],
    )
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.train()(x, edge_index)[masks[0]], y[masks[0]]).backward()
        optimizer.step()
        with torch.no_grad():
            is_right = (model.eval()(x, edge_index).argmax(1) == y).float()
        best = max(best, tuple(float(is_right[mask].mean()) for mask in masks[1:]), key=lambda each: each[0])
    return best[1]


def compare(encoding, goals, folder):
    (nodes, edges), ours, theirs, began = _tables(), [], [], time.monotonic()
    x = torch.tensor(_library_features(encoding, nodes["abstract"]), dtype=torch.float32)
    library_s, y = time.monotonic() - began, torch.tensor(pd.to_numeric(nodes["label"]).fillna(-1).to_numpy()).long()
    edge_index, began = to_undirected(torch.tensor(edges.to_numpy().T)), time.monotonic()
    adjacency = torch.sparse_coo_tensor(
        edge_index.flip(0), torch.ones(edge_index.shape[1]), [len(x)] * 2
    ).to_sparse_csr()
    graph = {"nodes": {"path": nodes, "features": {"column": "abstract", "encoding": encoding}}, "edges": edges}
    store = raygnn.partition(graph=graph | {"undirected": True, "partitions": 1}, output=folder / encoding)
    build_s = time.monotonic() - began
    for seed in SEEDS:
        run = raygnn.train(
            graph={"store": store.path, "split": {"val": 0.2, "test": 0.2, "seed": seed}},
            model={"name": "sage", "hidden": 64, "layers": 2},
            training={"mode": "full_graph", "epochs": EPOCHS, "lr": 0.01},
            resources={"executor": "local"},
            seed=seed,
            output=folder / f"{encoding}-{seed}",
        )
        ours.append(run.metrics["test"]["accuracy"])
        split = run.predictions.to_pandas().sort_values("id")["split"].fillna("").to_numpy()
        theirs.append(_plain_pyg(x, adjacency, y, split, seed))
    goals.check(
        mean(ours) > mean(theirs) - 0.01,
        f"{encoding}: test accuracy {mean(ours):.4f} {np.round(ours, 3)}, against {mean(theirs):.4f} "
        f"{np.round(theirs, 3)} in plain PyG. The build took {build_s:.1f} s, and the library {library_s:.1f} s",
    )


if __name__ == "__main__":
    run_parts({encoding: partial(compare, encoding) for encoding in ("words", "text")})
