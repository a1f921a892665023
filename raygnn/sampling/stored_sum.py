"""The layout of the stored sum: each node's aggregate of its neighbours' features, in a float32 table.

The table is read as the features of a second node type, which has the same nodes and no edges. So it is mapped, served,
cached and put on a device exactly as features are. Each partition's worker keeps the rows of its own nodes.
"""

from dataclasses import replace

from raygnn.graph.format.manifest import Manifest, node_file

SUMS = 1
"""The node type as which the table is read."""


def sums_file(partition: int) -> str:
    return node_file(partition, SUMS, "x")


def sums_shape(manifest: Manifest, partition: int) -> tuple[int, int]:
    nodes = manifest.node_types[0]
    return nodes.offsets[partition + 1] - nodes.offsets[partition], nodes.features.width


def with_sums(manifest: Manifest) -> Manifest:
    """Return the manifest of a homogeneous graph with the table added, for reading rows. It cannot be sampled from."""
    (nodes,) = manifest.node_types
    shapes = {sums_file(index): sums_shape(manifest, index) for index in range(manifest.partitions)}
    return replace(
        manifest,
        node_types=[nodes, replace(nodes, features=replace(nodes.features, dtype="float32"))],
        files=manifest.files | {name: 4 * rows * width for name, (rows, width) in shapes.items()},
    )
