"""The example that opens each guide runs in an empty folder.

The first run is just as it is pasted. Later guides' `raygnn run` goes without Ray, which takes most of their time.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
# The example of cluster.md needs two terminals. tests/cluster_files runs its cluster, and kills a node of it.
# That of gpus.md needs a GPU, after a `raygnn check` that tests/cluster runs.
ELSEWHERE = "cluster", "gpus"
GUIDES = [DOCS / "first-run.md", *sorted(page for page in (DOCS / "guides").glob("*.md") if page.stem not in ELSEWHERE)]
WITHOUT_RAY = 'raygnn() { [ "$1" != run ] || set -- "$@" resources.executor=local; command raygnn "$@"; }\n'
LOCAL_ONLY = {"bottleneck", "nightly", "node-prediction", "own-model", "predicting"}


def case(page):
    return pytest.param(page, id=page.stem, marks=[pytest.mark.without_ray] * (page.stem in LOCAL_ONLY))


@pytest.mark.slow
@pytest.mark.parametrize("page", [case(page) for page in GUIDES])
def test_the_example_runs(page, tmp_path):
    example = page.read_text().split("\n## Example\n")[1].split("\n## ")[0]
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", example, re.DOTALL | re.MULTILINE)
    assert blocks
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    prelude = "" if page.stem == "first-run" else WITHOUT_RAY
    for language, code in blocks:
        command = ["bash", "-e", "-c", prelude + code] if language == "sh" else [sys.executable, "-c", code]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
