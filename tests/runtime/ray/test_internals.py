"""Ray's private names stay in one module, and a release of Ray without them does little harm."""

import ast
import builtins
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import ray

import raygnn
from raygnn.runtime.ray import internals

PACKAGE = Path(raygnn.__file__).parent
PRIVATE = re.compile(r"ray(\.\w+)*\._(?!_version__)|ray\.(autoscaler|core|dashboard|experimental|util\.client)\b")
NODE = {"NodeID": "a", "Alive": True, "Resources": {"CPU": 2.0}}


def private_names(statements):
    names = []
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
        elif isinstance(node, ast.Attribute) and (
            node.attr.startswith("__ray") or ast.unparse(node).startswith("ray.")
        ):
            names.append(ast.unparse(node))
    return [name for name in names if PRIVATE.match(name) or ".__ray" in name]


def test_only_the_functions_of_one_module_use_them():
    for file in PACKAGE.rglob("*.py"):
        if not re.search(r"import ray\b|from ray\b|__ray", source := file.read_text()):
            continue
        statements = ast.parse(source).body
        if file == Path(internals.__file__):
            assert private_names(statements)
            statements = [each for each in statements if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
        assert not private_names(statements), file


def test_no_other_module_reads_an_actor_class_by_a_private_name():
    users = [file for file in PACKAGE.rglob("*.py") if re.search(r"\b_default_options|__ray_", file.read_text())]
    assert users == [Path(internals.__file__)]


def test_an_actor_class_is_unwrapped_with_its_options(caplog):
    class Plain:
        pass

    cls, options = internals.unwrap_actor_class(actor_class := ray.remote(num_cpus=2)(Plain))
    assert (cls, options["num_cpus"], internals.unwrap_actor_class(Plain)) == (Plain, 2, (Plain, {}))
    del actor_class._default_options
    assert internals.unwrap_actor_class(actor_class) == (actor_class, {}) and "only plain classes" in caplog.text


def test_the_installed_ray_has_them():
    """Otherwise an upgrade would only be a warning in some log."""
    for node in ast.walk(ast.parse(Path(internals.__file__).read_text())):
        if isinstance(node, ast.ImportFrom):
            exec(ast.unparse(node), {})


def test_a_ray_without_the_dashboards_packages_is_not_told_that_it_has_them(monkeypatch):
    """Its agent would die of an ImportError, and take the node with it."""
    monkeypatch.setitem(sys.modules, "aiohttp_cors", None)
    monkeypatch.delitem(sys.modules, "ray.dashboard.optional_deps", raising=False)
    with ExitStack() as patches:
        internals.HeadNode.__new__(internals.HeadNode)._speed_up(patches, 1)
        assert "aiohttp_cors" in str(ray._private.utils.get_dashboard_dependency_error())


@pytest.fixture
def changed_ray(monkeypatch):
    def without_private_names(name, scope=None, *rest, real=builtins.__import__):
        if PRIVATE.match(name) and scope is vars(internals):
            raise ImportError(f"No module named {name!r}")
        return real(name, scope, *rest)

    monkeypatch.setattr(builtins, "__import__", without_private_names)
    monkeypatch.setattr(ray, "nodes", lambda: [NODE])
    monkeypatch.setattr(internals, "visible_gpus", lambda: ["a GPU"] * 3)
    internals._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (internals.address_from_ray_start, "127.0.0.1:1"),
        (internals.is_client, False),
        (internals.draining_nodes, set()),
        (internals.unreserved_resources, {"a": {"CPU": 2.0}}),
        (internals.granted_bundles, []),
        (lambda: internals.kv_read("raygnn", "queue"), {}),
        (lambda: internals.kv_write("raygnn", "queue", None), None),
        (internals.is_worker, False),
        (internals.has_autoscaler, False),
        (lambda: internals.gcs_is_silent(1), False),
        (internals.count_gpus, 3),
        (internals.forget_token, None),
    ],
)
def test_a_job_on_a_cluster_does_without_them(changed_ray, monkeypatch, tmp_path, caplog, function, expected):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("127.0.0.1:1\n")
    assert function() == function() == expected
    (warning,) = caplog.messages
    assert f"Ray {ray.__version__} has changed" in warning and "Install ray==" in warning


@pytest.mark.parametrize(
    "function",
    [internals.ensure_token, lambda: internals.on_loopback().__enter__(), lambda: internals.HeadNode(0, 0, 0)],
)
def test_an_own_cluster_is_refused_with_a_remedy(changed_ray, function):
    with pytest.raises(raygnn.RunError, match=r"cannot start a cluster of its own\. Start one with ray start --head"):
        function()
