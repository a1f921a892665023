"""The report's advice, read as a user reads it, against what the job's own schema accepts."""

import copy
import re
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import pytest
import yaml

from raygnn.reporting import summary
from raygnn.reporting.diagnosis import CAUSES, findings
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import PHASES, Amounts, Rank, StepProfile
from raygnn.spec.job import JobSpec
from raygnn.spec.units import parse_budget

KEY = r"(?:graph|model|training|resources|checkpoints)\.[a-z_.]*[a-z]"
ADVICE = re.compile(rf"(raise|lower) ({KEY})(?: \(now (.*?)\))?|(set) ({KEY})=(\[.*?\]|\w+)", re.IGNORECASE)
LABOR, STORED_SUM = "set training.sampling=labor", "set training.num_neighbors=[15,10,-1]"


def record_of(spec, options, plan=None, steps=1000, train=10_000, val_s=0, peak=1):
    events = [
        {"event": "run_started"},
        {"event": "planned", "nodes": [{"id": f"node{at}", **(plan or {})} for at in range(2)]},
        {"event": "scoring", "split_sizes": {"train": train}},
        {"event": "options", "edges": 10**6, "degree": 40} | options,
        {"event": "training_started", "steps": steps},
        {"event": "epoch", "epoch": 1, "val_s": val_s},
    ]
    memory = [{"node": "node0", "budget": 2, "planned_peak": 2, "measured_peak": peak}]
    return Record(Path("run"), {"memory": memory}, spec, [each | {"time": at} for at, each in enumerate(events)], [])


def profile_of(ranks, seeds=1000, on_gpus=False):
    return StepProfile(10, seeds, 1, ranks, {}, on_gpus, False, 0)


def rank_of(number, seconds, counts, background=(), nodes=1):
    amounts = (Amounts(float, each) for each in (seconds, background, counts))
    return Rank(f"trainer {number}", f"node{number % nodes}", *amounts)


def random_run(random):
    """Return a valid job, as in `spec.yaml`, with timings. Settings are often at the ends of their ranges."""
    one = lambda *choices: random.choice(choices)  # noqa: E731
    is_whole, is_local, on_gpus, has_store = (random.random() < 0.25 for _ in range(4))
    trainers, samplers = (1, 1) if is_local else (one(1, 1, 2, 3), one(1, 1, 2, 256))
    hops, heads, train = [one(-1, 0, 1, 1, 2, 15) for _ in range(one(1, 2, 3))], one(1, 4), one(1, 64, 10_000)
    job = {
        "graph": {"store": "/store"}
        if has_store
        else {"synthetic": {}, "feature_dtype": one("fp32", "fp16", "bf16"), "split": one(None, {"val": one(0, 0.2)})},
        "model": {"name": "gat", "heads": heads, "hidden": one(heads, 128), "embeddings": one(None, 1, {"a": 1}, 8)},
        "training": {
            "mode": "full_graph" if is_whole else "sampled",
            "remote_neighbors": one("hybrid", "cache"),
            "num_neighbors": (fan_outs := one(hops, hops, {"default": hops})),
            "eval_num_neighbors": fan_outs,
            "sampling": one("auto", "uniform", "labor", "weighted"),
            "batch_size": one(1, 64, 10_000),
            "shards": one(trainers, trainers + 1, 4096),
            "precision": one("fp32", "bf16"),
        },
        "resources": {
            "executor": "local" if is_local else "ray",
            "trainers": one(trainers, {"min": 1, "max": trainers + 1}),
            "samplers": one("auto", samplers),
            "graph_on": one("auto", "host"),
            "memory_per_node": one(None, "8GB", "50%", "100%"),
            "device_memory": one(None, "8GB", "100%"),
            "feature_cache": one("auto", 0, "1GB"),
        },
        "checkpoints": {"every_steps": one(None, 1)},
    }
    spec = JobSpec.model_validate(job).to_dict()
    options = {
        "labor": not is_whole and job["training"]["sampling"] in ("auto", "uniform"),
        "stored_sum": not is_whole and one(True, False),
        "half_features": spec["graph"]["feature_dtype"] == "fp32",
    }
    on_device = on_gpus and not is_whole and job["resources"]["graph_on"] == "auto" and one(True, False)
    plan = {"samplers": samplers, "cache": one(0, 2**20), "features_on_disk": one(False, False, True)}
    plan |= {"graph_on": "device" if on_device else "host", "device_share": one(0.5, 1), "why_host": one(None, "so")}
    busy, nodes, ranks = random.sample(list(PHASES), 4), one(1, 2), []
    for number in range(trainers):
        seconds = {phase: random.random() for phase in busy} | {"forward": one(0.3, 1, 3)}
        counts = {"compute_s": one(0.3, 1) * seconds["forward"], "cache_misses": one(0, 5), "shards": one(1, 2)}
        counts |= {"nodes": 20_000, "edges": one(20_000, 50_000)}
        ranks.append(rank_of(number, seconds, counts, {"sampling": 1, "neighbours": one(0, 0, 2)}, nodes))
    seeds = min(train, job["training"]["batch_size"])
    return record_of(spec, options, plan, train=train, val_s=one(0, 9), peak=one(1, 1, 3)), profile_of(
        ranks, seeds, on_gpus
    )


def moved(key, now, up, spec):
    """Return the nearest value above or below `now` that is still of use. It is `now` if there is none."""
    if isinstance(now, dict):
        return {name: moved(key, each, up, spec) for name, each in now.items()}
    if isinstance(now, list):
        return [min(hop, 1) if hop >= 0 else 1 for hop in now]
    if isinstance(now, str):
        size = parse_budget(now, 100 * 2**30)
        return f"{min(100, size // 2**30 + 1)}{'%' if '%' in now else 'GB'}"
    if isinstance(now, float):
        return now * (2 if up else 0.5)
    unit = spec["model"]["heads"] if key == "model.hidden" else 1
    return now + unit if up else max(unit, now - unit)


def put(spec, key, value):
    *sections, name = key.split(".")
    for section in sections:
        spec = spec[section]
    spec[name] = value


def test_all_advice_can_be_followed_and_none_contradicts_other_advice():
    random, offered, causes = Random(0), Counter(), set()
    for _ in range(1500):
        record, profile = random_run(random)
        found = findings(record, profile)
        text, changed = "\n".join([*summary.overview(record), *map(str, found)]), copy.deepcopy(record.spec)
        in_effect = {
            "resources.trainers": len(profile.ranks),
            "resources.samplers": record.nodes["node0"]["samplers"],
            "model.embeddings": record.setting("model.embeddings") or 64,
        }
        values = defaultdict(set)
        for verb, key, said, sets, set_key, value in ADVICE.findall(text):
            verb, key = (verb or sets).lower(), key or set_key
            now = in_effect.get(key, record.setting(key))
            assert sets or (now is not None and said == str(now)), text
            value = yaml.safe_load(value) if sets else moved(key, now, verb == "raise", record.spec)
            assert value != now, text
            put(changed, key, value)
            values[key].add(str(value))
            offered[verb, key] += 1
        assert all(len(each) == 1 for each in values.values()), text
        assert not {"training.shards", "resources.trainers"} <= values.keys(), text
        if "training.shards too" in text:
            changed["training"]["shards"] = "auto"
        assert "training.batch_size" not in values or profile.seeds < record.last("scoring")["split_sizes"]["train"]
        assert record.setting("resources.executor") == "ray" or "resources.samplers" not in values, text
        assert not (
            "fewer cluster nodes" in text and re.search("(?i)raise resources.trainers|add cores|add GPUs", text)
        )
        assert not ("smaller model or batch" in text and "training.batch_size" in values), text
        JobSpec.model_validate(changed)
        causes |= {each.cause for each in found}
    assert causes == set(CAUSES)
    both_ways = {(verb, f"resources.{key}") for verb in ("raise", "lower") for key in ("trainers", "samplers")}
    assert both_ways | {("set", "training.sampling"), ("set", "training.num_neighbors")} <= offered.keys()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {LABOR, STORED_SUM}),
        *(({"phase": phase}, {LABOR, STORED_SUM}) for phase in ("gather", "fetch", "copy")),
        ({"phase": "samples"}, {STORED_SUM}),
        ({"phase": "allreduce"}, set()),
        ({"options": {"labor": False}}, {STORED_SUM}),
        ({"options": {"stored_sum": False}}, {LABOR}),
        ({"options": {"degree": 4}}, {STORED_SUM}),
        ({"options": {"degree": 8}}, {STORED_SUM}),
        ({"options": {"degree": 8, "stored_sum": False}}, {LABOR}),
        ({"nodes": 99_000}, {STORED_SUM}),
        ({"steps": 5}, {LABOR}),
        ({"hops": [15, 10, -1]}, {LABOR}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_labor_and_the_stored_sum_are_suggested_only_where_they_help(changes, expected):
    given = {"phase": "forward", "options": {}, "nodes": 50_000, "steps": 1000, "hops": [15, 10, 5]} | changes
    spec = {"training": {"num_neighbors": given["hops"], "sampling": "auto"}}
    record = record_of(spec, {"labor": True, "stored_sum": True} | given["options"], steps=given["steps"])
    counts = {"nodes": given["nodes"], "edges": 100_000, "compute_s": 1}
    (finding,) = findings(record, profile_of([rank_of(0, {given["phase"]: 1}, counts)]))
    assert {each for each in (LABOR, STORED_SUM) if each in finding.text.replace("Set ", "set ")} == expected


@pytest.mark.parametrize(
    ("phase", "trim", "told_at", "expected"),
    [
        ("forward", True, 1, ["not trimmed, so its layers compute 6.5 times the rows that are needed: it has a norm."]),
        ("forward", True, -1, []),  # That was before the run resumed.
        ("forward", True, None, []),
        ("forward", False, None, ["set model.trim=true."]),
        ("allreduce", True, 1, []),
    ],
)
def test_an_untrimmed_model_is_named_where_it_computes_for_long(phase, trim, told_at, expected):
    record = record_of({"model": {"import": "net:Net", "trim": trim}}, {})
    if told_at is not None:
        record.events.append({"event": "untrimmed", "time": told_at, "reason": "it has a norm", "rows": 6.5})
    (finding,) = findings(record, profile_of([rank_of(0, {phase: 1}, {"compute_s": 1})]))
    assert re.findall(r"not trimmed.*?norm\.|set model.trim=true\.", finding.text) == expected
