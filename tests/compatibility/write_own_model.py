"""Have a release of raygnn train a user's own model, as `write_fixtures.py` does for the built-in ones.

    RELEASE/.venv/bin/python tests/compatibility/write_own_model.py tests/compatibility/releases/42836a8/own-model

The folder holds the job, its code, and two runs: `finished`, and `with-loss`, whose loss is the user's too.
"""

import subprocess
import sys
from pathlib import Path

from write_fixtures import writing

PLACE = Path("/srv/raygnn-own-model")
FILES = {
    "job.yaml": """\
graph: {synthetic: {nodes: 40, degree: 4, features: 4, classes: 2, signal: 0.5}, partitions: 1}
model: released_net:Net
training: {epochs: 1, num_neighbors: [-1, -1], shards: 1}
resources: {trainers: 1}
checkpoints: {keep: 1}
""",
    "released_net.py": """\
import torch
from released_parts import activate
from torch_geometric.nn import SAGEConv


class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.second = SAGEConv(in_channels, 4), SAGEConv(4, out_channels)

    def forward(self, x, edge_index):
        return self.second(activate(self.first(x, edge_index)), edge_index)
""",
    "released_parts.py": "def activate(x):\n    return x.relu()\n",
    "released_loss.py": "def loss(out, y):\n    return -out.log_softmax(1).gather(1, y[:, None]).mean()\n",
}


def main(destination):
    with writing(PLACE, "project", destination) as project:
        project.mkdir()
        for name, text in FILES.items():
            (project / name).write_text(text)
        for overrides in (["output=finished"], ["output=with-loss", "task.loss=released_loss:loss"]):
            subprocess.run(
                [sys.executable, "-B", "-m", "raygnn", "run", "job.yaml", *overrides], cwd=project, check=True
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
