"""A store, as `raygnn.partition` returns it."""

from dataclasses import dataclass, field

from raygnn.graph.format.manifest import Manifest
from raygnn.spec.errors import counted
from raygnn.storage.folders import Location


@dataclass(frozen=True)
class Store:
    """A partitioned graph. Printing it shows the cut and the balance."""

    path: Location
    _manifest: Manifest = field(repr=False)

    @property
    def cut(self) -> float:
        """The share of edges whose ends lie in different partitions."""
        return self._manifest.cut / max(self._manifest.edges, 1)

    @property
    def balance(self) -> dict[str, float]:
        """For `nodes`, `edges` and training `seeds`, the largest partition's count over the mean."""
        loads = self._manifest.loads().items()
        return {name: max(load) * len(load) / sum(load) if sum(load) else 1.0 for name, load in loads}

    def __str__(self) -> str:
        manifest, loads = self._manifest, self._manifest.loads()
        lines = [
            f"{self.path}: {describe(manifest)}",
            "",
            f"{'partition':<10}{'nodes':>14}{'edges':>16}{'seeds':>14}",
        ]
        for index, (nodes, edges, seeds) in enumerate(zip(*loads.values(), strict=True)):
            lines.append(f"{index:<10}{nodes:>14,}{edges:>16,}{seeds:>14,}")
        balance = ", ".join(f"{name} {ratio:.3f}" for name, ratio in self.balance.items())
        lines += [
            "",
            f"cut: {self.cut:.1%} of edges ({manifest.cut:,})",
            f"balance (largest over mean): {balance}",
        ]
        return "\n".join([*manifest.notes, *lines])


def describe(manifest: Manifest) -> str:
    return (
        f"{counted(manifest.nodes, 'node')} and {counted(manifest.edges, 'edge')} in "
        f"{counted(manifest.partitions, 'partition')}"
    )
