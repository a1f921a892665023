"""Hive-partitioned folders, Delta tables, and other formats whose transaction log lists the live files."""

import json
import shutil
import sys

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from raygnn import InputError
from raygnn.jobs.background.upload import Upload
from raygnn.sources.tables.files.session import fingerprint_of
from raygnn.storage.inputs.files import list_files
from tests.support.graphs import make_store
from tests.support.table_rows import read
from tests.support.tables import write

FRAME = pd.DataFrame(
    {"id": [1, 2, 3, 4], "age": [5.0, 6, 7, 8], "city": ["a/b c", "a/b c", None, "é=%41"], "year": [1, 1, 2, 2], "n": 0}
)


def by_id(columns):
    return pa.table(columns).sort_by("id").to_pydict()


def copied(folder, place):
    for file in filter(lambda each: each.is_file(), folder.rglob("*")):
        place.write(f"table/{file.relative_to(folder)}", file.read_bytes())
    return f"{place}/table"


def test_hive_keys_are_columns_where_pandas_had_them(tmp_path, place):
    frame = FRAME.assign(zip="10001")
    frame.to_parquet(tmp_path / "made", partition_cols=["year", "city", "zip"])
    found = read(copied(tmp_path / "made", place))
    assert list(found) == list(frame) and by_id(found) == pa.table(frame).to_pydict()


def test_only_the_folders_below_the_path_are_keys(tmp_path):
    write(tmp_path, {"run=7/_day=1/zip=007/a.csv": "id\n1\n", "run=7/_day=2/zip=/a.csv": "id,_day\n2,9\n"})
    expected = {"id": ["1", "2"], "_day": ["1", "9"], "zip": ["007", None]}
    assert read(tmp_path / "run=7") == read(tmp_path / "run=7/*/*/a.csv") == expected
    with pytest.raises(InputError, match="Give the folder above that one"):
        make_store(
            tmp_path, edges={"path": tmp_path / "run=7", "source": "id", "target": "run"}, task="link_prediction"
        )


def test_a_key_is_in_ranges_and_in_the_fingerprint_unless_it_is_ignored(tmp_path):
    FRAME.assign(label=[0, 1] * 2).to_parquet(tmp_path / "nodes", partition_cols=["year"])
    write(tmp_path, {"edges": "source,target\n1,2\n"})
    nodes = {"path": tmp_path / "nodes", "features": ["age..n"]}
    for ignore, names in ([], ["age", "city", "year", "n"]), (["*"], ["age", "city", "n"]):
        store = make_store(tmp_path, nodes=nodes, edges=tmp_path / "edges", split={"train": 1}, ignore=ignore)
        assert [group.name for group in store.manifest.node_types[0].features.groups] == names
    files = list_files(tmp_path / "nodes", "")
    assert [each[2:] for each in fingerprint_of(files)] == [(("year", "1"),), (("year", "2"),)]
    assert fingerprint_of(files, lambda name: True) == [(file.name, file) for file in files]


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    """A table that has been overwritten, updated, checkpointed, widened and deleted from."""
    folder = tmp_path_factory.mktemp("delta") / "table"
    write_deltalake(folder, FRAME.assign(age=-1.0), partition_by=["city"])
    write_deltalake(folder, FRAME, mode="overwrite")
    DeltaTable(folder).update(new_values={"age": 60.0}, predicate="id = 2")
    DeltaTable(folder).create_checkpoint()
    write_deltalake(folder, FRAME[:1].assign(id=5, late=True), mode="append", schema_mode="merge")
    DeltaTable(folder).delete("id = 4")
    return folder


def test_a_delta_table_has_only_its_live_rows_however_it_is_given(delta, place):
    rows = pa.table(FRAME).take([0, 1, 2, 0]).to_pydict()
    expected = rows | {"id": [1, 2, 3, 5], "age": [5, 60, 7, 5], "late": [None, None, None, True]}
    path = copied(delta, place)
    assert list(read(path)) == [field.name for field in DeltaTable(delta).schema().fields]
    for pattern in ("", "/**/*.parquet", "/city=*", "*"):
        assert by_id(read(path + pattern)) == expected
    assert by_id(read(f"{path}/city=__HIVE_DEFAULT_PARTITION__"))["age"] == [7]
    stale = min((delta / "city=__HIVE_DEFAULT_PARTITION__").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    with pytest.raises(InputError, match="no file of the current version"):
        read(f"{path}/{stale.relative_to(delta)}")


def test_a_delta_tables_fingerprint_follows_its_live_files(delta, tmp_path):
    def fingerprint():
        return [(name, file.fingerprint(), *keys) for name, file, *keys in fingerprint_of(list_files(folder, ""))]

    folder = shutil.copytree(delta, tmp_path / "table")
    before = fingerprint()
    DeltaTable(folder).vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert fingerprint() == before
    DeltaTable(folder).delete("id = 3")
    assert fingerprint() != before


def test_a_delta_table_is_submitted_with_its_log(delta, tmp_path):
    shutil.copytree(delta, tmp_path / "job/table")
    write(tmp_path, {"job/job.yaml": "graph: {nodes: table}"})
    Upload.of(tmp_path / "job/job.yaml", {}).copy_to(tmp_path / "sent")
    assert read(tmp_path / "sent/table") == read(delta)


def test_delta_tables_that_cannot_be_read_right_are_refused(tmp_path, monkeypatch):
    write_deltalake(tmp_path, FRAME, configuration={"delta.enableDeletionVectors": "true"})
    assert read(tmp_path)["id"] == [1, 2, 3, 4]
    log = (tmp_path / f"_delta_log/{0:020}.json").read_text()
    actions = {name: action for line in log.splitlines() for name, action in json.loads(line).items()}
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": 34, "cardinality": 1}
    for message, changed in {
        "deletion vectors": {"add": actions["add"] | {"deletionVector": vector}},
        "shallow clone": {"add": actions["add"] | {"path": "s3://other/part-0.parquet"}},
        "lacks its file gone.parquet": {"add": actions["add"] | {"path": "gone.parquet"}},
        "log cannot be read": {"metaData": {}},
    }.items():
        write(
            tmp_path,
            {f"_delta_log/{0:020}.json": "\n".join(json.dumps({k: v}) for k, v in (actions | changed).items())},
        )
        with pytest.raises(InputError, match=message):
            read(tmp_path)
    write_deltalake(tmp_path / "mapped", FRAME, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(InputError, match="column mapping"):
        read(tmp_path / "mapped")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"pip install 'raygnn\[delta\]'"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "log"),
    [
        ("Iceberg", "data/day=1/0.parquet", "metadata/v1.metadata.json"),
        ("Hudi", "2024/01/a.parquet", ".hoodie/hoodie.properties"),
        ("Paimon", "bucket-0/data-0.parquet", "snapshot/snapshot-1"),
        ("Spark stream", "day=1/part-0.csv", "_spark_metadata/0"),
        ("Lance", "data/0.lance", "_versions/1.manifest"),
        ("Hive ACID", "delta_0000001_0000001_0000/bucket_00000", "_other"),
        ("DuckLake", "main/ducklake-0197a5c2-1d6e-7c3b-9f00-0123456789ab.parquet", "_other"),
    ],
)
def test_other_folders_with_a_log_are_refused_by_name(place, name, data, log):
    for each in (f"table/{data}", f"table/{log}", "table/notes.csv", "plain/metadata/a.csv", "plain/part-0.csv"):
        place.write(each, b"id\n1\n")
    for path in ("table", f"table/{data}", f"table/{data.split('/')[0]}", f"t*/**/*{data[-3:]}"):
        with pytest.raises(InputError, match=f" is .*{name}"):
            read(f"{place}/{path}")
    assert read(f"{place}/table/notes.csv") == {"id": ["1"]} and read(f"{place}/plain") == {"id": ["1", "1"]}


def test_file_names_can_be_the_split(tmp_path):
    write(tmp_path, {"e/train.txt": "a\tb\nb\tc\nc\td\n", "e/valid.v2.txt": "a\tc\nb\td\n", "e/test.txt": "a\td\n"})
    edges = {"path": tmp_path / "e", "header": False, "file_column": "file"}
    store = make_store(tmp_path, edges=edges, split="file", task="link_prediction")
    assert [len(store.links(split)) for split in ("train", "val", "test")] == [3, 2, 1]


def test_a_file_column_that_would_not_have_the_names_is_refused(tmp_path):
    write(tmp_path, {"e/day=1/train.csv": "source,target,kind\n1,2,3\n"})
    for path, column, problem in [
        (tmp_path / "e", "Kind", "already has a column 'Kind'"),
        (tmp_path / "e", "day", "already give a column 'day'"),
        (pa.table({"source": [1], "target": [2]}), "file", "has no files"),
    ]:
        with pytest.raises(InputError, match=f"file_column: .*{problem}"):
            make_store(tmp_path, edges={"path": path, "file_column": column}, task="link_prediction")
