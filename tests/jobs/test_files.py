"""Users' files stay, and a job reads the store that it opened."""

import errno
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

import raygnn
from raygnn import InputError, RunError
from raygnn.cli import app
from raygnn.control.training import TrainingController
from raygnn.graph.build import builder
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.store_files import open_store
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.storage.locations import open_folder
from tests.support.graphs import save_arrays, untidy_graph
from tests.support.places import bucket, contents, on_small_disk, s3_server  # noqa: F401


@pytest.fixture
def job(job, tmp_path):
    job["training"]["epochs"], job["graph"]["cache_dir"] = 2, tmp_path / "cache"
    return job


def graph(seed=0, **keys):
    return {"synthetic": {"nodes": 60, "degree": 4, "features": 4, "classes": 2, "seed": seed}, **keys}


def plant(folder, *names):
    for name in names:
        open_folder(folder).write(name, name.encode())
    return {name: name.encode() for name in names}


def flip_a_bit(folder, name):
    data = bytearray(folder.read(name))
    data[-1] ^= 64
    folder.write(name, bytes(data))


def during_training(monkeypatch, action):
    commit, pending = ProgressTracker.commit, [action]
    monkeypatch.setattr(
        ProgressTracker, "commit", lambda *arguments: (pending and pending.pop()(), commit(*arguments))[1]
    )


@pytest.mark.parametrize("partitioner", ["mincut", "hash"])
def test_replacing_a_store_leaves_its_input_and_the_users_other_files(tmp_path, partitioner):
    store = raygnn.partition(graph=graph(partitions=3), output=tmp_path / "store").path
    own = plant(store, "notes.txt", "parts/2/nodes/0/mine.npy", "backup/parts/0/nodes/0/x.npy")
    save_arrays(store / "input", untidy_graph())
    own |= {f"input/{name}": data for name, data in contents(open_folder(store / "input")).items()}
    raygnn.partition(graph={"arrays": store / "input", "partitioner": partitioner}, output=store, overwrite=True)
    manifest, files = read_manifest(store), contents(open_folder(store))
    assert manifest.nodes == 90 and own.items() <= files.items()
    assert files.keys() == {*own, "manifest.json", *map(manifest.path_of, manifest.files)}


def test_going_on_and_overwriting_leave_the_users_files(job, tmp_path):
    run = raygnn.train(job, checkpoints={"keep": 1})
    (checkpoint,) = (each.name for each in (run.path / "checkpoints").iterdir())
    own = plant(run.path, "model/model.onnx", "predictions/reviewed.csv", "predictions/mine/part-00000.parquet")
    own |= plant(run.path, "predictions/joined.parquet", f"checkpoints/{checkpoint}/notes.txt", "checkpoints/a.txt")
    for options in ({"training": {"epochs": 3}}, {"seed": 1, "overwrite": True}):
        later = raygnn.train(job, checkpoints={"keep": 1}, **options)
        assert own.items() <= contents(open_folder(run.path)).items() and len(later.predictions) == 90
    assert len(list(run.path.glob("checkpoints/*/checkpoint.json"))) == 1 and not list(run.path.glob(".*"))

    scores = raygnn.predict(later, output=tmp_path / "scores").path
    own = plant(scores, "notes.txt", "part-00099.parquet")
    raygnn.predict(later, output=scores, overwrite=True)
    assert own.items() <= contents(open_folder(scores)).items()


def test_a_failed_overwrite_leaves_the_earlier_model(job, monkeypatch):
    run = raygnn.train(job)
    before = contents(open_folder(run.path / "model"))
    during_training(monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        raygnn.train(job, seed=1, overwrite=True)
    assert contents(open_folder(run.path / "model")) == before and (run.path / "predictions").is_dir()


def test_nothing_behind_a_link_is_changed(job, tmp_path):
    store, linked = raygnn.partition(graph=graph(), output=tmp_path / "store").path, tmp_path / "linked"
    linked.mkdir()
    shutil.copy(store / "manifest.json", linked)
    for name in ("nodes", "parts", "targets"):
        (linked / name).symlink_to(store / name)
    for seed in (1, 2):
        raygnn.partition(graph=graph(seed), output=linked, overwrite=True)
    open_store(store).close()

    run = raygnn.train(job)
    (run.path / "predictions").symlink_to((run.path / "predictions").rename(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="put the folder itself in its place"):
        raygnn.train(job, training={"epochs": 3})
    assert raygnn.load_run(run.path).metrics == run.metrics


def test_a_finished_run_needs_no_earlier_store(job, tmp_path):
    monday = raygnn.train(job, output=tmp_path / "monday")
    job["graph"]["keep_partitions"], job["training"]["init_from"] = True, monday.path
    raygnn.train(job)
    shutil.rmtree(monday.result["graph"]["store"])
    assert len(raygnn.train(job, training={"epochs": 3}).result["epochs"]) == 3


def test_a_job_keeps_reading_a_store_that_is_replaced(job, tmp_path, monkeypatch, capsys):
    job["graph"] = {"store": raygnn.partition(graph=graph(), output=tmp_path / "store").path}
    expected = raygnn.train(job, output=tmp_path / "undisturbed").predictions.to_arrow()
    during_training(monkeypatch, lambda: raygnn.partition(graph=graph(1), output=tmp_path / "store", overwrite=True))
    assert raygnn.train(job).predictions.to_arrow() == expected
    assert "still reads the earlier store" in capsys.readouterr().out
    raygnn.partition(graph=graph(1), output=tmp_path / "store")
    assert len(list(tmp_path.glob("store/**/global_id.npy"))) == 1


@pytest.mark.parametrize("how", ["deleted", "copied over"])
def test_a_job_stops_if_its_store_changes_behind_raygnns_back(job, tmp_path, monkeypatch, how):
    store = raygnn.partition(graph=graph(partitions=1), output=tmp_path / "store").path
    other = raygnn.partition(graph=graph(1, partitions=1), output=tmp_path / "other").path

    def change():
        if how == "deleted":
            shutil.rmtree(store)
            other.rename(store)
        else:
            with (store / "parts/0/nodes/0/x.npy").open("r+b") as file:
                file.write((other / "parts/0/nodes/0/x.npy").read_bytes())

    during_training(monkeypatch, change)
    with pytest.raises(RunError, match="was replaced or deleted while this job was using it"):
        raygnn.train(job | {"graph": {"store": store}})
    assert raygnn.load_run(job["output"]).result["status"] == "failed" and not Path(job["output"], "model").exists()


@pytest.mark.slow
def test_a_job_stops_if_its_store_in_a_bucket_is_replaced(job, bucket, monkeypatch):  # noqa: F811
    raygnn.partition(graph=graph(), output=bucket.location)
    during_training(monkeypatch, lambda: raygnn.partition(graph=graph(1), output=bucket.location, overwrite=True))
    with pytest.raises(RunError, match="was replaced or deleted while this job was using it"):
        raygnn.train(job | {"graph": {"store": bucket.location}})


def test_the_loser_of_a_race_for_one_output_is_told(tmp_path, monkeypatch):
    from raygnn.sources.stores import building

    locking, rivals = building.locking, [graph(1)]

    def after_a_rival(*arguments):
        if rivals:
            raygnn.partition(graph=rivals.pop(), output=tmp_path / "store")
        return locking(*arguments)

    monkeypatch.setattr(building, "locking", after_a_rival)
    with pytest.raises(InputError, match="holds another store"):
        raygnn.partition(graph=graph(), output=tmp_path / "store")
    raygnn.partition(graph=graph(1), output=tmp_path / "store")


@pytest.mark.slow
def test_a_store_is_written_at_a_mount_point_and_a_full_disk_is_resumable(tmp_path):
    code = f"""
import os, sys, raygnn
from raygnn.graph.build.estimate import BuildEstimate
os.mkdir(sys.argv[1] + "/lost+found")
for _ in range(2):
    try:
        raygnn.partition(graph={{"synthetic": {{"nodes": 3000}}, "partitions": 1}}, output=sys.argv[1])
    except (raygnn.InputError, raygnn.RunError) as error:
        print(getattr(error, "resumable", "refused"), "Make room" in str(error))
    BuildEstimate.lack_of_disk = lambda *_: None  # as if another program had taken the room meanwhile
raygnn.partition(graph={graph(partitions=1)}, output=sys.argv[1])
print(sorted(os.listdir(sys.argv[1])))
"""
    expected = ["refused True", "True True", str(["lost+found", "manifest.json", "nodes", "parts", "targets"])]
    assert on_small_disk(code, tmp_path).splitlines() == expected


def test_a_full_cache_ends_a_run_that_can_be_repeated(job, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(builder, "read_edges", full)
    with pytest.raises(RunError, match=r"Make room there.*graph\.cache_dir") as raised:
        raygnn.train(job)
    assert raised.value.resumable


def test_only_a_full_disk_is_blamed_on_room(job, monkeypatch):
    def fail(self):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(TrainingController, "_train", fail)
    with pytest.raises(RunError, match=r"could not go on: Too many open files\. Raise ulimit -n$"):
        raygnn.train(job)


@pytest.mark.parametrize("name", ["parts/1/edges/0/source.npy", "manifest.json"])
def test_a_damaged_store_is_built_again_if_cached_and_else_named(job, tmp_path, capsys, name):
    def damage(folder):
        if name != "manifest.json":
            return flip_a_bit(folder, name)
        folder.write(name, folder.read(name).replace(b'"cut": ', b'"cut": 1'))

    first = raygnn.train(job)
    damage(open_folder(Path(first.result["graph"]["store"])))
    capsys.readouterr()
    again = raygnn.train(job, output=tmp_path / "again").predictions if "npy" in name else None
    assert (again or raygnn.predict(first, output=tmp_path / "scores")).to_arrow() == first.predictions.to_arrow()
    assert ("damaged. It will be built again" if again else "Building the store") in capsys.readouterr().out

    store = raygnn.partition(job, output=tmp_path / "store").path
    damage(open_folder(store))
    with pytest.raises(InputError, match=f"{name} .*damaged. Write it again with raygnn partition --overwrite"):
        raygnn.train(job | {"graph": {"store": store}}, output=tmp_path / "refused")
    open_store(raygnn.partition(job, output=store, overwrite=True).path).close()


@pytest.mark.slow
def test_a_damaged_store_in_a_buckets_cache_is_dropped(job, bucket, tmp_path):  # noqa: F811
    job["graph"]["cache_dir"] = bucket.location
    first = raygnn.train(job, output=tmp_path / "first")
    flip_a_bit(open_folder(first.result["graph"]["store"]), "parts/1/edges/0/source.npy")
    with pytest.raises(RunError, match=r"source\.npy .* dropped from the cache") as raised:
        raygnn.train(job)
    assert raised.value.resumable and raygnn.train(job).metrics == first.metrics


def test_pruning_spares_stores_in_use_and_what_is_not_raygnns(tmp_path):
    def command(*words):
        result = CliRunner().invoke(app, ["cache", *words, "--cache-dir", str(cache)])
        assert result.exit_code == 0, result.output
        return result.output.splitlines()

    cache = tmp_path / "cache"
    for seed in range(3):
        raygnn.sample(graph=graph(seed, cache_dir=cache), seeds=1)
    used, annotated, _ = sorted(cache.iterdir())
    own = plant(cache, f"{annotated.name}/notes.txt", "mine/manifest.json")
    plant(cache, f".raygnn-draft-{'0' * 32}/left-by-a-killed-build")
    with closing(open_store(used)):
        *lines, total = command("list")
        assert len(lines) == 4 and sum("60 nodes" in line for line in lines) == 3 and total.endswith(f"in {cache}")
        assert [line.split()[0] for line in lines if "in use" in line] == [used.name]
        assert command("prune", "--older-than", "1") == [f"Freed 0B in {cache}"]
        assert sorted(line.split()[0] for line in command("prune")) == ["Freed", "Kept", *["Removed"] * 3]
        open_store(used).close()
    command("prune")
    assert contents(open_folder(cache)) == own
