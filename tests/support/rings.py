"""A ring whose ranks are threads of one process."""

from dataclasses import dataclass
from queue import SimpleQueue


@dataclass
class ThreadRing:
    rank: int
    size: int
    mail: dict
    """By sender and receiver."""

    @classmethod
    def of(cls, size):
        mail = {(sender, receiver): SimpleQueue() for sender in range(size) for receiver in range(size)}
        return [cls(rank, size, mail) for rank in range(size)]

    def start_ring(self, outgoing, incoming, way):
        for turn, tensor in enumerate(outgoing, 1):
            self.mail[self.rank, (self.rank + turn * way) % self.size].put(tensor.clone())
        for turn, tensor in enumerate(incoming, 1):
            tensor.copy_(self.mail[(self.rank - turn * way) % self.size, self.rank].get(timeout=60))
        return lambda turn: None
