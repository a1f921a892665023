"""The peers' environments, and the graph that they and raygnn are measured on. Running this makes them all.

Usage: python -m tests.benchmarks.peers

They are kept in `RAYGNN_BENCH_DIR`, or else in `.peers/`. Installing needs the network, and pyg-lib needs micromamba.
raygnn's last release is a peer too, and comes from the git history.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from raygnn.sources.synthetic import SyntheticGraph
from raygnn.spec.graph import Synthetic
from raygnn.spec.task import Task
from tests.support.steps import new_steps

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(os.environ.get("RAYGNN_BENCH_DIR") or ROOT / ".peers").resolve()
REFERENCE_NODES = 500_000
RELEASE = "42836a8"
# With these, glibc keeps freed memory, as it does in raygnn's trainers. That spares DGL most of its page faults.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# PyPI's torch 2.2.1 does not import without its CUDA libraries, even on a CPU.
DGL = ["dgl==2.1.0", "torch==2.2.1", "torchdata==0.7.1", "numpy<2", "pandas", "pyyaml", "pydantic", "setuptools"]
PYG_LIB = ["pyg-lib=0.4.0", "pytorch=2.7.1=cpu*", "numpy"]
INSTALL_TIMEOUT_S = 3600


def dgl_python() -> Path:
    return _python("dgl")


def pyg_lib_python() -> Path:
    return _python("pyg-lib")


def run_in_dgl(script, *arguments, **env):
    """Run a script of this folder in DGL's environment, and return the JSON on its last line."""
    command = [dgl_python(), "-I", Path(__file__).with_name(script), *map(str, arguments)]
    printed = subprocess.check_output(command, env=os.environ | {"DGLBACKEND": "pytorch"} | env, timeout=1200)
    return json.loads(printed.splitlines()[-1])


def released(commit=RELEASE) -> Path:
    """A folder with a release's `raygnn` and `jobs`, compiled. It runs in this environment, first on PYTHONPATH."""
    folder = FOLDER / f"raygnn-{commit}"
    if not (folder / "installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit, "raygnn", "jobs"], cwd=ROOT, timeout=60)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True, timeout=60)
        for module in (["compileall", "-q", "raygnn"], ["raygnn.training.precompile"]):
            env = os.environ | {"PYTHONPATH": str(folder)}
            subprocess.run([sys.executable, "-m", *module], cwd=folder, env=env, check=True, timeout=INSTALL_TIMEOUT_S)
        (folder / "installed").touch()
    return folder


def reference_arrays(nodes=REFERENCE_NODES) -> Path:
    """A folder for `graph.arrays`. Every edge is there once in each direction."""
    folder = FOLDER / f"reference-{nodes}"
    if not folder.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            draft = Path(scratch) / "arrays"
            draft.mkdir()
            for name, array in _generate(nodes, Path(scratch)).items():
                np.save(draft / f"{name}.npy", array)
            draft.rename(folder)
    return folder


def with_fewer_seeds(nodes, train, folder) -> Path:
    """Fill `folder` with the reference graph, with only `train` seeds to train on and a few to evaluate."""
    folder.mkdir()
    for file in reference_arrays(nodes).iterdir():
        if file.stem.endswith("_idx"):
            np.save(folder / file.name, np.load(file)[: train if file.stem == "train_idx" else 128])
        else:
            (folder / file.name).symlink_to(file)
    return folder


def _generate(nodes, scratch):
    with SyntheticGraph(Synthetic(nodes=nodes), Task()).open(new_steps(scratch)) as graph:
        pairs = np.concatenate([[chunk.source, chunk.target] for chunk in graph.edges[0].chunks()], 1, dtype=np.int64)
        x, y = np.concatenate(list(graph.nodes[0].features())), graph.labels.y.read().astype(np.int64)
    keys = np.sort(pairs * nodes + pairs[::-1], axis=None)
    edge_index = np.stack(np.divmod(keys[np.diff(keys, prepend=-1) != 0], nodes))
    ends = np.cumsum([nodes * 8192 // 100_000, nodes // 100, nodes // 50])
    train, val, test, _ = np.split(np.random.default_rng(0).permutation(nodes), ends)
    return {"edge_index": edge_index, "x": x, "y": y, "train_idx": train, "val_idx": val, "test_idx": test}


def _python(peer):
    if not (FOLDER / peer / "installed").exists():
        raise SystemExit(f"{peer} is not installed in {FOLDER}. Run `python -m tests.benchmarks.peers` first")
    return FOLDER / peer / "bin/python"


def _install(peer, module, *commands):
    prefix = FOLDER / peer
    if not (prefix / "installed").exists():
        print(f"Installing {peer} in {prefix}", flush=True)
        for command in (*commands, [prefix / "bin/python", "-c", f"import {module}"]):
            subprocess.run(command, env=os.environ | {"DGLBACKEND": "pytorch"}, check=True, timeout=INSTALL_TIMEOUT_S)
        (prefix / "installed").touch()


if __name__ == "__main__":
    if not (FOLDER / "pyg-lib/installed").exists() and not shutil.which("micromamba"):
        raise SystemExit("pyg-lib is not on PyPI. Put micromamba on the PATH, to install it from conda-forge")
    venv, pip = [sys.executable, "-m", "venv", FOLDER / "dgl"], [FOLDER / "dgl/bin/python", "-m", "pip"]
    _install("dgl", "dgl.distributed", venv, [*pip, "install", "--quiet", *DGL])
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    _install("pyg-lib", "pyg_lib", [*create, "--prefix", FOLDER / "pyg-lib", *PYG_LIB])
    reference_arrays()
    released()
