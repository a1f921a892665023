import pytest

from raygnn.planning.nodes import Machine, Node
from raygnn.planning.trials import TrialSize, processors, share_out
from raygnn.spec.units import GB


def node(name, memory, cpus, gpus=0):
    return Node(name, name, Machine(memory * GB, memory * GB, cpus, name), cpus, cpus, *[memory * GB] * 2, gpus, gpus)


@pytest.mark.parametrize(
    ("nodes", "on_gpus", "cap", "most", "counts", "cpus"),
    [
        ([node("a", 64, 8)], False, None, 100, [8], 1),  # A graph for each would leave room for two.
        ([node("a", 27, 8)], False, None, 100, [3], 2.66),
        ([node("a", 64, 8)], False, "24GB", 100, [2], 4),
        ([node("a", 64, 8), node("b", 64, 8)], False, None, 4, [2, 2], 4),
        ([node("a", 64, 8), node("b", 21, 8)], False, None, 100, [8, 0], 1),
        ([node("a", 64, 8, gpus=2)], True, None, 100, [2], 4),
    ],
)
def test_a_node_counts_the_graph_once_for_all_its_trials(nodes, on_gpus, cap, most, counts, cpus):
    found = share_out(TrialSize(own=2 * GB, shared=20 * GB, on_gpus=on_gpus), nodes, cap, most)
    assert (list(found.values()), processors(found, nodes)) == (counts, cpus)
