"""The link decoders, losses and shared negatives against their formulas, whatever the shards and partitions."""

import numpy as np
import pandas as pd
import pytest
import torch

from raygnn.models.decoders import link_decoder
from tests.support.graphs import make_store
from tests.support.links import logits, train_plainly, whole_steps
from tests.support.marks import slow_but
from tests.support.ranks import Partitions, setup_for

DECODERS = ["dot", "cosine", "distmult", "complex", "transe"]
SHARED = {"shared": 4, "group": 5}
TASKS = {
    "complex": {"decoder": "complex", "loss": "softmax", "negatives": SHARED, "rank": "both"},
    "transe": {"decoder": "transe", "loss": "bce", "negatives": SHARED | {"uniform": 2}, "rank": "both"},
    "cosine": {"decoder": "cosine", "loss": "bpr", "negatives": SHARED},
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("stores")
    pairs = random.permutation(np.column_stack(np.triu_indices(30, 1)))[:100]
    rows = pd.DataFrame(pairs, columns=["source", "target"]).assign(kind=random.choice([*"abc"], 100))
    edges = {"path": rows, "relation": "kind"}
    return {count: make_store(folder, None, count, edges=edges, task="link_prediction") for count in (1, 3)}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_is_its_formula_from_either_end(name):
    random = torch.Generator().manual_seed(0)
    decoder, relation = link_decoder(name, 0.1, 3, 6), torch.arange(20) % 3
    for parameter in decoder.parameters():
        parameter.data = torch.randn(parameter.shape, generator=random)
    source, target = torch.randn(2, 20, 6, generator=random)
    expected = logits(name, dict(decoder.named_parameters()), source[:, None], target[:, None], relation)[:, 0]
    inverse = decoder.logit((decoder.inverse_query(target, relation) * decoder.key(source)).sum(dim=1))
    torch.testing.assert_close([decoder(source, target, relation), inverse], [expected] * 2, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", slow_but(TASKS, "complex"))
def test_training_in_shards_that_cut_groups_equals_plain_torch(ranks, stores, name):
    store, task = stores[3], {"name": "link_prediction", **TASKS[name]}
    training = {"epochs": 20, "batch_size": 17, "shards": 3, "lr": 0.01}
    keys = {"task": task, "model": {"layers": 0, "embeddings": 6}, "training": training}
    ours, setup = ranks.train(store, 2, **keys), setup_for(store, **keys)
    table = torch.tensor(Partitions(store.path, setup).tables(0)[0], requires_grad=True)
    losses = train_plainly(store, setup, task, [table], torch.nn.Module(), lambda: {0: table})
    assert len(losses) >= 100
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4)


@pytest.mark.parametrize("shard_by", ["partition", "random"])
def test_a_links_shared_negatives_depend_on_neither_shards_nor_partitions(stores, shard_by):
    def negatives(store, all_seeds):
        ids = store.input_id(0)
        return {
            int(row): (*ids[seeds.shared[group]], *ids[seeds.shared_source[group]])
            for seeds in all_seeds
            for row, group in zip(store.seeds("train", "row")[seeds.rows], seeds.group, strict=True)
        }

    task, training = {"name": "link_prediction", **TASKS["complex"]}, {"epochs": 1, "batch_size": 20}
    whole = negatives(stores[1], whole_steps(stores[1], setup_for(stores[1], task=task, training=training).schedule))
    schedule = setup_for(stores[3], task=task, training=training | {"shards": 3, "shard_by": shard_by}).schedule
    sampler = stores[3].sampler(schedule)
    shards = (sampler.shard(step, shard).seeds for step in schedule.steps("train", 0) for shard in range(3))
    assert negatives(stores[3], shards) == whole
    assert len(set(whole.values())) == len(whole) // 5
