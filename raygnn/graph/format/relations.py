"""Number a graph's relations, whether each is an edge type of its own or a value of a type's relation column."""

from collections.abc import Sequence

from raygnn.graph.format.chunks import EdgeSet
from raygnn.graph.format.schema import EdgeName


class Relations:
    """All relations of some edge sets, numbered type after type. A type without a relation column is one relation."""

    def __init__(self, edge_sets: Sequence[EdgeSet]) -> None:
        self.edge_sets = edge_sets
        self.names = list[EdgeName]()
        self.places = list[tuple[int, int]]()
        """Each relation's edge type, and its value in that type's relation column, or 0."""
        self.of_type = list[range]()
        for index, edges in enumerate(edge_sets):
            own = edges.relation_names
            self.of_type.append(range(len(self.names), len(self.names) + len(own)))
            self.names += own
            self.places += [(index, value) for value in range(len(own))]
        self.index = {name: at for at, name in enumerate(self.names)}

    def __len__(self) -> int:
        return len(self.names)

    def edges(self, relation: int) -> EdgeSet:
        """Return the edge set that holds a relation."""
        return self.edge_sets[self.places[relation][0]]

    def by_type(self, relations: Sequence[int]) -> dict[int, list[int]]:
        """Return the values of some relations, by their edge type."""
        values = dict[int, list[int]]()
        for index, value in map(self.places.__getitem__, relations):
            values.setdefault(index, []).append(value)
        return values
