"""The example that opens each guide runs as it is pasted, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
# The example of cluster.md needs two terminals. tests/cluster_files runs its cluster, and kills a node of it.
GUIDES = [DOCS / "first-run.md", *sorted(page for page in (DOCS / "guides").glob("*.md") if page.stem != "cluster")]


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_the_example_runs(page, tmp_path):
    example = page.read_text().split("\n## Example\n")[1].split("\n## ")[0]
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", example, re.DOTALL | re.MULTILINE)
    assert blocks
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks:
        command = ["bash", "-e", "-c", code] if language == "sh" else [sys.executable, "-c", code]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
