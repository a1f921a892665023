"""Each partition has the known links of its own sources, and answers for them."""

from dataclasses import replace

import numpy as np
import pytest

from raygnn.control.workers import StoreFactory
from raygnn.embeddings.settings import LearnedSettings
from raygnn.graph.format.manifest import KNOWN_LINKS
from raygnn.runtime.local.calls import LocalHandle
from raygnn.runtime.local.interrupts import Interrupts
from raygnn.runtime.workers import store as store_worker
from raygnn.runtime.workers.graph import PartitionWorker
from raygnn.runtime.workers.process import Process
from raygnn.sampling.known_links import finder_in_windows
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import DamagedStore
from raygnn.storage import npy
from raygnn.storage.locations import open_folder
from tests.support.contract import partition_of
from tests.support.graphs import make_store, untidy_graph
from tests.support.places import contents, remote, server  # noqa: F401
from tests.support.ranks import setup_for

PROCESS = Process("127.0.0.1", is_own=False)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    graph = {name: untidy_graph()[name] for name in ("edge_index", "x")}
    return make_store(tmp_path_factory.mktemp("links"), graph, 3, task="link_prediction")


def copied_links(store, location, index):
    files = store_worker.StoreWorker(StoreFactory(store.path, store.manifest, None, None, ""), PROCESS)
    factory = replace(partition_of(store, location), index=index, learned=LearnedSettings([0], 0, 0, True))
    access = replace(factory.store, server=LocalHandle("store", files, Interrupts()))
    worker = PartitionWorker(replace(factory, store=access), PROCESS)
    return np.array(worker.arrays().map(KNOWN_LINKS))


def test_another_machine_copies_only_the_links_of_its_partition(store, remote, monkeypatch):  # noqa: F811
    monkeypatch.setattr(store_worker, "BLOCK_BYTES", 1000)
    for name, data in contents(open_folder(store.path)).items():
        remote.write(name, data)
    known = store.files.map(KNOWN_LINKS)
    owner = np.searchsorted(store.manifest.node_types[0].offsets, known // 2 // 90, "right") - 1
    assert KNOWN_LINKS not in store.manifest.seed_files() | store.manifest.structure_files(0)
    for location, index in ((store.path, 0), (store.path, 1), (store.path, 2), (remote.location, 1)):
        assert copied_links(store, location, index).tolist() == known[owner == index].tolist() != []

    name = store.manifest.path_of(KNOWN_LINKS)
    remote.write(name, b"damage" + remote.read(name)[6:])
    with pytest.raises(DamagedStore, match=r"known\.npy"):
        copied_links(store, remote.location, 1)


def test_links_are_found_alike_here_on_other_machines_and_in_windows(store, monkeypatch):
    monkeypatch.setattr(npy, "WINDOW_BYTES", 400)
    known, sources = store.files.map(KNOWN_LINKS), np.random.default_rng(0).integers(90, size=200)
    expected = [known[known // 180 == source] for source in sources]
    for find in (store.view().known_links, store.view([1], neighbours=[0]).known_links, finder_in_windows(known)):
        found = find(sources, 180 * np.add.outer(sources, [0, 1]))
        assert found.counts.tolist() == list(map(len, expected))
        assert found.keys.tolist() == np.concatenate(expected).tolist()

    schedule = setup_for(store, task="link_prediction").schedule
    here, elsewhere = (store.sampler(schedule, local).shard(Step("val", 0), 0).seeds for local in (None, []))
    assert here.negative.tolist() == elsewhere.negative.tolist()
    assert not np.isin(90 * here.node + here.negative[:, 0], known // 2).any()
