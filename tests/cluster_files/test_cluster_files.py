"""The files in `clusters/`. Each check also gets a spoilt copy, which it must refuse."""

import copy
import json
import os
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import jsonschema
import psutil
import pytest
import ray
import yaml
from ray.autoscaler._private.aws import config as aws_config
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start

from raygnn.spec.loading.loader import load_spec, parse_overrides
from tests.support.clusters import BIN, family, signal_all, wait_for

ROOT = Path(__file__).parents[2]
LOCAL = ROOT / "clusters" / "local.py"
LAUNCHED = ["hosts.yaml", "aws.yaml"]


def documents(name, old="", new=""):
    text = (ROOT / "clusters" / name).read_text()
    assert old in text
    return list(yaml.safe_load_all(text.replace(old, new, 1)))


def read(name, old="", new=""):
    return documents(name, old, new)[-1]


def cluster_of(file):
    return file["spec"]["rayClusterConfig" if file["kind"] == "RayService" else "rayClusterSpec"]


def groups(job):
    cluster = cluster_of(job)
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def start_options(file):
    """Return what each `ray start` is given, the head's first, as the installed Ray parses it."""
    if "spec" in file:
        flags = {name for option in start.params if option.is_flag for name in option.opts}
        commands = [
            [f"--{key}" if f"--{key}" in flags else f"--{key}={value}" for key, value in each["rayStartParams"].items()]
            for each in groups(file)
        ]
    else:
        config = prepare_config(file)  # Where a file has no commands, Ray's defaults expose the dashboard.
        lines = config["head_start_ray_commands"] + config["worker_start_ray_commands"]
        commands = [shlex.split(line.partition("ray start")[2]) for line in lines if "ray start" in line]
    assert len(commands) >= 2
    known = {name for option in start.params for name in option.opts}
    assert {word.partition("=")[0] for words in commands for word in words} <= known
    return [start.make_context("start", words).params for words in commands]


def check_rays_schema(file):
    jsonschema.validate(file, json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text()))
    validate_config(prepare_config(file))


def check_mounts(file):
    mounted = set(file["file_mounts"].values())
    assert all((ROOT / source).exists() for source in mounted)
    assert mounted >= {"raygnn", "pyproject.toml", "README.md", "constraints.txt"}


def check_metrics(file):
    assert {options["metrics_export_port"] for options in start_options(file)} == {8080}


def check_authentication(file):
    assert (cluster_of(file)["authOptions"]["mode"] if "spec" in file else file["auth_mode"]) == "token"
    assert "RAY_AUTH" not in json.dumps(file)  # Such a variable would win.


def check_dashboard(file):
    if "spec" in file:
        head = groups(file)[0]
        assert (head["serviceType"], head["enableIngress"]) == ("ClusterIP", False)
        assert not re.search("headService|hostNetwork|hostPort", json.dumps(file))
    else:
        assert start_options(file)[0]["dashboard_host"] == "127.0.0.1"
        assert "security_group" not in file["provider"]


def check_security_groups(file):
    """Ray is not left to make a group, which would open SSH to everyone. All nodes share the user's."""
    with patch.object(aws_config, "_upsert_security_groups", side_effect=AssertionError("Ray would make a group")):
        kinds = aws_config._configure_security_group(file)["available_node_types"].values()
    assert {tuple(kind["node_config"]["SecurityGroupIds"]) for kind in kinds} == {("sg-REPLACE_ME",)}


def check_markets(file):
    for name, kind in file["available_node_types"].items():
        market = kind["node_config"].get("InstanceMarketOptions", {}).get("MarketType", "on-demand")
        assert kind["labels"]["market"] == market == ("spot" if name == "trainers" else "on-demand")


def check_shared_memory(job):
    for group, options in zip(groups(job), start_options(job), strict=True):
        pod = group["template"]["spec"]
        mounts = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
        volume = next(volume["emptyDir"] for volume in pod["volumes"] if volume["name"] == mounts["/dev/shm"])
        assert volume["medium"] == "Memory"
        assert int(volume["sizeLimit"].removesuffix("Gi")) * 2**30 > options["object_store_memory"]


def check_autoscaling(job):
    """Ray's autoscaler can read the cluster, and finds a group for what the job's entry point asks."""
    cluster = job["spec"]["rayClusterSpec"]
    assert cluster["enableInTreeAutoscaling"]
    assert cluster["rayVersion"] == re.search(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "a"}, "spec": cluster})
    _, _, path, *overrides = job["spec"]["entrypoint"].split()
    placement = load_spec(ROOT / Path(path).relative_to("/opt/raygnn"), parse_overrides(overrides)).resources.placement
    for selector, resource in ((placement.partitions, "CPU"), (placement.trainers, "GPU")):
        kinds = [kind for kind in config["available_node_types"].values() if kind["labels"] == selector]
        assert any(kind["resources"].get(resource) and kind["max_workers"] > kind["min_workers"] for kind in kinds)


def check_application(service):
    """Ray Serve accepts the config, and builds the application with replicas that the workers have CPUs for."""
    from ray._common.utils import import_attr
    from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
    from ray.serve.schema import ServeDeploySchema

    (config,) = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"])).applications
    args = config.args | {"run": config.args["run"].replace("REPLACE_ME", "bucket")}
    deployment = call_user_app_builder_with_args_if_necessary(import_attr(config.import_path), args)._bound_deployment
    (workers,) = cluster_of(service)["workerGroupSpecs"]
    cpus = workers["replicas"] * int(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"])
    assert deployment.num_replicas * deployment.ray_actor_options["num_cpus"] <= cpus


SPOILT = [
    ("rayservice.yaml", start_options, "num-cpus:", "cpus:"),
    ("rayservice.yaml", check_authentication, "{mode: token}", "{mode: disabled}"),
    ("rayservice.yaml", check_dashboard, "ClusterIP", "LoadBalancer"),
    ("rayservice.yaml", check_shared_memory, "sizeLimit: 1Gi", "sizeLimit: 0Gi"),
    ("rayservice.yaml", check_application, "replicas: 4", "replicas: 7"),
    ("rayservice.yaml", check_application, "num_neighbors:", "fan_outs:"),
    *(
        (name, *case)
        for name in LAUNCHED
        for case in [
            (check_rays_schema, "rsync_exclude:", "rsync_excludes:"),
            (check_mounts, ": README.md", ": README.rst"),
            (start_options, "--disable-usage-stats", "--no-usage-stats"),
            (check_metrics, ":6379 --metrics-export-port=8080", ":6379"),
            (check_authentication, "auth_mode: token", "auth_mode: disabled"),
            (check_authentication, "ulimit -n hard;", "export RAY_AUTH_MODE=disabled;"),
            (check_dashboard, "--dashboard-host=127.0.0.1", "--dashboard-host=0.0.0.0"),
        ]
    ),
    ("aws.yaml", check_rays_schema, "head_node_type: head", "head_node_type: missing"),
    ("aws.yaml", check_dashboard, "cache_stopped_nodes: false", "security_group: {IpPermissions: [{FromPort: 8265}]}"),
    ("aws.yaml", check_security_groups, "SecurityGroupIds: *groups", ""),
    ("aws.yaml", check_security_groups, "SecurityGroupIds: *groups", "SecurityGroupIds: [sg-other]"),
    ("aws.yaml", check_markets, "{market: spot}", "{market: on-demand}"),
    ("rayjob.yaml", start_options, "num-cpus:", "cpus:"),
    ("rayjob.yaml", check_metrics, '"8080"', '"9090"'),
    ("rayjob.yaml", check_authentication, "{mode: token}", "{mode: disabled}"),
    ("rayjob.yaml", check_dashboard, "ClusterIP", "LoadBalancer"),
    ("rayjob.yaml", check_shared_memory, "sizeLimit: 10Gi", "sizeLimit: 1Gi"),
    ("rayjob.yaml", check_autoscaling, "{pool: trainers}", "{pool: gpus}"),
]


@pytest.mark.parametrize(("name", "check", "old", "new"), SPOILT)
def test_a_file_passes_and_a_spoilt_copy_does_not(name, check, old, new):
    check(read(name))
    spoilt = read(name, old, new)
    with pytest.raises((AssertionError, ValueError, jsonschema.ValidationError)):
        check(spoilt)


def admits(policy, source, target, port, same_namespace=True):
    """Apply Kubernetes' rules for incoming traffic to two pods, given by their labels."""

    def selects(selector, labels):
        assert selector.keys() <= {"matchLabels"}
        return selector.get("matchLabels", {}).items() <= labels.items()

    def is_source(peer):
        assert peer.keys() <= {"podSelector", "namespaceSelector"}
        in_namespace = selects(peer["namespaceSelector"], {}) if "namespaceSelector" in peer else same_namespace
        return in_namespace and selects(peer.get("podSelector", {}), source)

    return not selects(policy["podSelector"], target) or any(
        (not rule.get("ports") or port in [each["port"] for each in rule["ports"]])
        and (not rule.get("from") or any(map(is_source, rule["from"])))
        for rule in policy["ingress"]
    )


def check_network_policy(policy, job):
    assert (policy["apiVersion"], policy["kind"]) == ("networking.k8s.io/v1", "NetworkPolicy")
    assert policy["spec"]["policyTypes"] == ["Ingress"]  # Pods need DNS and buckets, and the autoscaler the API server.
    reaches, dashboard, gloo = partial(admits, policy["spec"]), start_options(job)[0]["dashboard_port"], 40123
    pods = [group["template"]["metadata"]["labels"] for group in groups(job)]
    submitter = job["spec"]["submitterPodTemplate"]["metadata"]["labels"]
    operator = {"app.kubernetes.io/component": "kuberay-operator"}  # as its Helm chart and its kustomization have it
    assert all(reaches(source, target, gloo) for source in pods for target in pods)
    assert reaches(submitter, pods[0], dashboard)
    assert reaches(operator, pods[0], dashboard, same_namespace=False)
    for pod in pods:
        assert not reaches(operator, pod, gloo) and not reaches(submitter, pod, gloo)
        for port in (dashboard, 6379, gloo):
            assert not reaches({"ray.io/is-ray-node": "yes"}, pod, port)
            assert not reaches(pod, pod, port, same_namespace=False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("labels: *member", "labels: {}"),
        ("labels: {raygnn/submitter: raygnn}", "labels: {}"),
        ("- namespaceSelector: {}", "-"),
        ("port: 8265", "port: 8266"),
        ("- {protocol: TCP, port: 8265}", "[]"),
        ("[Ingress]", "[Ingress, Egress]"),
    ],
)
def test_only_the_rayjobs_own_pods_reach_its_trainers(old, new):
    check_network_policy(*documents("rayjob.yaml"))
    with pytest.raises(AssertionError):
        check_network_policy(*documents("rayjob.yaml", old, new))


def test_only_labelled_clients_reach_the_rayservice():
    network, service = documents("rayservice.yaml")
    policy = network["spec"]
    for pod in (each["template"]["metadata"]["labels"] for each in groups(service)):
        assert [admits(policy, {"raygnn/client": "raygnn-scorer"}, pod, port) for port in (8000, 8265)] == [True, False]
        assert admits(policy, pod, pod, 6379) and not admits(policy, {}, pod, 8000)


def closed(schema):
    """Refuse unknown fields, as kubectl does. A CRD does not say so itself."""
    schema = copy.copy(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(field) for name, field in schema["properties"].items()}
        schema.setdefault("additionalProperties", schema.get("x-kubernetes-preserve-unknown-fields", False))
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


def test_the_rayjob_fits_kuberays_schema():
    if not os.environ.get("RAYGNN_TEST_KUBERAY_CRD"):
        pytest.skip("RAYGNN_TEST_KUBERAY_CRD does not name KubeRay's ray.io_rayjobs.yaml")
    job, crd = read("rayjob.yaml"), yaml.safe_load(Path(os.environ["RAYGNN_TEST_KUBERAY_CRD"]).read_text())["spec"]
    versions = {f"{crd['group']}/{version['name']}": version["schema"] for version in crd["versions"]}
    validator = jsonschema.Draft4Validator(closed(versions[job["apiVersion"]]["openAPIV3Schema"]))
    assert job["kind"] == crd["names"]["kind"]
    validator.validate(job)
    for old, new in [("minReplicas:", "minReplica:"), ("sizeLimit:", "size:"), ('"8080"', "8080")]:
        assert not validator.is_valid(read("rayjob.yaml", old, new))


def test_the_image_is_built_from_the_checkout_and_holds_no_token():
    text = (ROOT / "clusters" / "Dockerfile").read_text()
    copied = {source for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for source in line.split()}
    assert copied == set(read("hosts.yaml")["file_mounts"].values())
    assert re.findall(r"RAY_AUTH\S*|get-auth-token|^EXPOSE", text, re.MULTILINE) == ["RAY_AUTH_MODE=token"]


@pytest.mark.parametrize(
    "option", ["--nodes=0", "--nodes=two", "--cpus=0", "--memory=4", "--memory=1MB", "--metrics-port=70000", "--gpus=1"]
)
def test_a_bad_option_gets_one_line(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(LOCAL))["parse_options"]([option])
    (line,) = capsys.readouterr().err.splitlines()
    assert option.partition("=")[0] in line


def test_a_port_in_use_is_refused():
    local = runpy.run_path(str(LOCAL))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(local["ClusterError"], match="--metrics-port"):
        local["free_port"](taken.getsockname()[1], "--metrics-port")


def get(url, token=None):
    request = Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=10) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, ""
    except OSError:
        return None, ""


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return alive


@pytest.fixture
def local_cluster():
    with tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as name:  # Short, for sockets.
        home, log = Path(name), Path(name) / "log"
        env = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        env |= {"HOME": name, "TMPDIR": name, "RAY_AUTH_MODE": "disabled"}  # which it must not obey
        port = 20000 + os.getpid() % 10000  # Below those that the kernel hands out, so that the next is free too.
        ports = [f"--metrics-port={port}", f"--dashboard-port={port - 1}"]
        with log.open("w") as out:
            command = [sys.executable, LOCAL, "--nodes=2", "--cpus=3", "--memory=1GB", *ports]
            process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=out, stderr=out)
        try:
            wait_for(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None, "the cluster")
            assert process.poll() is None, log.read_text()
            yield process, log, (home / ".ray" / "auth_token").read_text().strip()
        finally:
            if process.poll() is None:
                signal_all(family(process.pid), signal.SIGKILL)
            process.wait(30)


USES_BOTH_NODES = """
import os, ray
for node in "01":
    ray.get(ray.remote(label_selector={"node": node})(lambda: open("job.py").read()).remote())
assert os.listdir() == ["job.py"]
"""


def check_that_a_submitted_job_keeps_its_files(dashboard_url, token, folder):
    (folder / "job.py").write_text(USES_BOTH_NODES)
    env = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    command = [BIN / "ray", "job", "submit", f"--address={dashboard_url}", "--working-dir=.", "--", "python", "job.py"]
    subprocess.run(command, cwd=folder, env=env, check=True, timeout=120)


@pytest.mark.slow
def test_local_runs_a_job_on_two_nodes_kills_one_and_leaves_nothing(local_cluster, tmp_path):
    process, log, token = local_cluster
    dashboard_url = re.search(r"Dashboard: (\S+)", log.read_text())[1]
    nodes_url = f"{dashboard_url}/api/v0/nodes"
    nodes = json.loads(get(nodes_url, token)[1])["data"]["result"]["result"]
    seen = {(node["labels"]["node"], node["node_ip"], node["state"], node["resources_total"]["CPU"]) for node in nodes}
    assert seen == {("0", "127.0.0.1", "ALIVE", 3), ("1", "127.0.0.1", "ALIVE", 3)}

    (_, head_port), (pid, port) = re.findall(r"pid (\d+), metrics on 127.0.0.1:(\d+)", log.read_text())
    assert int(port) == int(head_port) + 1
    metrics_url = f"http://127.0.0.1:{port}/metrics"
    wait_for(lambda: "\nray_" in get(metrics_url, token)[1], "the metrics of node 1", 30)
    assert get(nodes_url)[0] == get(metrics_url)[0] == 401

    pids = {each.pid for each in family(process.pid)}
    sockets = [each for each in psutil.net_connections("tcp") if each.pid in pids and each.status == "LISTEN"]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}

    check_that_a_submitted_job_keeps_its_files(dashboard_url, token, tmp_path)

    everyone, victims = family(process.pid), family(int(pid))
    process.stdin.write(b"kill 1\n")
    process.stdin.close()
    wait_for(lambda: "Node 1 is killed" in log.read_text() and not running(victims), "node 1 to die", 10)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(2)  # The end of its input does not end it.
    assert get(nodes_url, token)[0] == 200

    process.terminate()
    assert process.wait(30) == 0
    wait_for(lambda: not running(everyone), "every process to end", 10)
