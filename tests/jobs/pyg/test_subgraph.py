import torch
from torch_geometric.data import HeteroData

from raygnn.graph.format.user_ids import UserIds
from raygnn.jobs.pyg.subgraph import as_batch
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.schedule.steps import Schedule, Step
from tests.support.graphs import make_store


def test_a_second_type_does_not_overwrite_one_with_the_default_names(tmp_path):
    data = HeteroData()
    data["node"].x, data["node"].y, data["spare"].x = torch.eye(30), torch.arange(30) % 3, torch.ones(4, 2)
    data["node", "to", "node"].edge_index = torch.stack([torch.arange(30), torch.arange(30).roll(1)])
    store = make_store(tmp_path, data=data, partitions=2)
    schedule = Schedule(0, 1, 8, 1, {"train": store.manifest.targets.size("train")}, [2], [2])
    shard = store.sampler(schedule).shard(Step("train", 0, 0), 0)
    ids = [UserIds(store.files, store.manifest, at) for at in range(2)]
    nodes = as_batch(store.manifest, shard, FeatureReader(store.view(), 0).of_subgraph(shard.subgraph), ids)["node"]
    assert nodes.x.equal(data["node"].x[nodes.n_id]) and nodes.y.equal(nodes.n_id[:8] % 3)
