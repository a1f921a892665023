"""raygnn installed away from the checkout. Its dependencies are lent by the environment that runs the tests."""

import filecmp
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import raygnn

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(source, folder):
    """Return the package's folder."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    call(
        folder / "bin/python",
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--no-compile",
        "--ignore-installed",
        source,
        cwd=folder,
    )
    assert call(folder / "bin/python", "-c", "import raygnn; print(raygnn.__path__[0])", cwd=folder).startswith(
        str(folder)
    )
    return packages / "raygnn"


@pytest.mark.slow
def test_a_wheel_and_a_git_url_give_a_raygnn_that_runs_its_starter(tmp_path):
    shutil.copytree(ROOT / "raygnn", (source := tmp_path / "source") / "raygnn")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for words in ("init", "add .", "-c user.name=tests -c user.email=tests@localhost commit -m all"):
        call("git", *words.split(), cwd=source)
    from_git = installed(f"git+{source.as_uri()}", tmp_path / "from-git")
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source, cwd=tmp_path)
    from_wheel = installed(next(tmp_path.glob("*.whl")), tmp_path / "from-wheel")
    names = [name.removeprefix("raygnn/") for name in call("git", "ls-files", "raygnn", cwd=source).splitlines()]
    assert "reporting/templates/run.html" in names
    assert all(filecmp.cmpfiles(source / "raygnn", each, names, False)[0] == names for each in (from_git, from_wheel))

    (work := tmp_path / "work").mkdir()
    call(tmp_path / "from-wheel/bin/raygnn", "init", cwd=work)
    call(tmp_path / "from-wheel/bin/raygnn", "run", "job.yaml", "output=run", "resources.executor=local", cwd=work)
    assert raygnn.load_run(work / "run").metrics["test"]["accuracy"] > 0.9
    page = (work / "run/report.html").read_text()
    assert "Bottleneck" in page and "<svg" in page and ".raygnn table" in page, "the installed templates are used"


def test_the_reports_templates_are_package_data():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["raygnn"]
    listed = {file for pattern in patterns for file in (ROOT / "raygnn").glob(pattern)}
    assert set((ROOT / "raygnn/reporting/templates").iterdir()) <= listed


def test_help_imports_nothing_heavy():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from raygnn.cli import main; main()"
    words = set(call(sys.executable, "-c", code, "--help", cwd=ROOT).split())
    assert "report" in words and not words & {"jinja2", "numpy", "pydantic", "ray", "torch"}
