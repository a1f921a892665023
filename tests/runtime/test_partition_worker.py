"""A partition's worker answers as the partition does in a process that has the whole store."""

from dataclasses import replace

import numpy as np

from raygnn.runtime.workers.graph import PartitionWorker
from raygnn.runtime.workers.process import Process
from raygnn.sampling.samplers.base import EdgeQuery
from raygnn.sampling.samplers.labor import LABOR
from tests.support.contract import partition_of
from tests.support.graphs import make_store, untidy_graph


def test_it_has_the_input_ids_of_other_partitions_only_for_labor(tmp_path):
    store, process = make_store(tmp_path, untidy_graph(), 3), Process("127.0.0.1", is_own=False)
    factory = replace(partition_of(store), has_clients=True)
    assert all(name.startswith("parts/0/") for name in PartitionWorker(factory, process).arrays().places)

    def sample(partition):
        nodes = np.arange(store.manifest.node_types[0].offsets[1], dtype=np.int32)
        return partition.choose(nodes, 0, 2, 5, EdgeQuery(LABOR)).source.tolist()

    worker = PartitionWorker(replace(factory, needs_source_ids=True), process)
    assert worker.query(sample) == sample(store.view().local[0])
