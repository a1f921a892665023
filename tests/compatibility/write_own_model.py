"""Have a release of raygnn train a user's own model, as `write_fixtures.py` does for the built-in ones.

    RELEASE/.venv/bin/python tests/compatibility/write_own_model.py tests/compatibility/releases/42836a8/own-model

The folder holds the job, its code, and two runs: `finished`, and `with-loss`, whose loss is the user's too.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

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
    if destination.exists():
        raise SystemExit(f"{destination} exists, and what a release wrote is never replaced")
    (project := PLACE / "project").mkdir(parents=True)
    try:
        env = os.environ | {"XDG_CACHE_HOME": str(PLACE / "cache"), "RAY_ADDRESS": "local"}
        for name, text in FILES.items():
            (project / name).write_text(text)
        for overrides in (["output=finished"], ["output=with-loss", "task.loss=released_loss:loss"]):
            command = [sys.executable, "-B", "-m", "raygnn", "run", "job.yaml", *overrides]
            subprocess.run(command, cwd=project, env=env, check=True)
        shutil.copytree(project, destination)
    finally:
        shutil.rmtree(PLACE)
    files = sorted(file for file in destination.rglob("*") if file.is_file())
    sums = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(destination)}\n" for file in files]
    (destination / "SHA256SUMS").write_text("".join(sums))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
