"""Read and write `manifest.json`. This is the only module that knows about the format's versions."""

from contextlib import suppress
from typing import Any

from raygnn.graph.format.manifest import MANIFEST, EdgeType, Manifest, NodeType, TargetEdges, Targets
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, Features, Rule, TextEncoder
from raygnn.spec.errors import DamagedStore, InputError
from raygnn.storage import fingerprints, records
from raygnn.storage.folders import Folder, Location
from raygnn.storage.locations import open_folder

STORE_FORMAT, STORE_VERSION = "raygnn-store", 2
REWRITE = "Write it again with raygnn partition --overwrite"

GRAPH_SCHEMA = records.Schema(
    {
        Manifest: "fingerprint builder node_types edge_types targets notes conventions folder files checksums "
        "time_range?",
        NodeType: "name offsets features has_ids",
        EdgeType: "name source_type target_type counts cut reverse columns table",
        Targets: "node_type classes counts kind edges time transform mean scale can_rank age_range? horizon? "
        "frozen_at? has_label_times?",
        TargetEdges: "types target_type features mirrors symmetric has_hard_negatives relations? mirror_relations? "
        "keeps_held_out? repeats?",
        Features: "groups dtype layout entries",
        FeatureGroup: "name width categories rule dates encoder?",
        TextEncoder: "kind model digest",
        Rule: "scale missing fill shift factor",
        EdgeColumns: "time weight features relations?",
        EdgeName: "source relation target table",
    }
)


def encode_manifest(manifest: Manifest) -> bytes:
    values = {"format": STORE_FORMAT, "version": STORE_VERSION, **GRAPH_SCHEMA.dump(manifest)}
    return records.encode(values | {"checksum": fingerprints.of_value(values)})


def holds_store(folder: Folder) -> bool:
    """Return whether `folder` has a store's manifest, whatever state its other files are in."""
    try:
        return records.decode(folder.read(MANIFEST), STORE_FORMAT) is not None
    except FileNotFoundError:
        return False


def read_manifest(store: Location) -> Manifest:
    """Read a store's manifest, and check that every file it lists is there at its size."""
    folder = open_folder(store)
    with folder.first_contact():
        return _with_files(folder, load_manifest(folder))


def find_manifest(folder: Folder) -> Manifest | None:
    """Like `read_manifest`, but return None if there is no complete store. An I/O failure still raises `OSError`."""
    with suppress(InputError):
        return _with_files(folder, load_manifest(folder))
    return None


def load_manifest(store: Folder) -> Manifest:
    """Read a store's manifest without checking the files that it lists."""
    try:
        values = records.decode(store.read(MANIFEST), STORE_FORMAT)
    except FileNotFoundError:
        raise InputError(f"{store} is not a store: it has no {MANIFEST}. Give what raygnn partition wrote") from None
    if values is None:
        raise DamagedStore(f"{store / MANIFEST} is not the manifest of a raygnn store", REWRITE)
    checksum = values.pop("checksum", None)
    # If the checksum fits the current version, any other version number is damage, and not a newer format.
    if checksum != fingerprints.of_value(values | {"version": STORE_VERSION}):
        records.check_version(store, values, STORE_VERSION)
    with suppress(ValueError):
        if values.get("version") == 1 and checksum is None:
            return GRAPH_SCHEMA.load(Manifest, _from_version_1(values))
        if checksum == fingerprints.of_value(values):
            return GRAPH_SCHEMA.load(Manifest, values)
    raise DamagedStore(f"{store / MANIFEST} is damaged", REWRITE)


def _from_version_1(values: dict[str, Any]) -> dict[str, Any]:
    return values | {"builder": 1, "conventions": {"merge_repeats": "first"}, "folder": "", "checksums": {}}


def _with_files(store: Folder, manifest: Manifest) -> Manifest:
    sizes = store.sizes()
    for name, size in manifest.files.items():
        if sizes.get(manifest.path_of(name)) != size:
            raise DamagedStore(
                f"{store / manifest.path_of(name)} is missing or cut short, so the store is damaged", REWRITE
            )
    return manifest
