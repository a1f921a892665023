"""Choose the keys that count towards a job's identity, so that adding a key to the spec changes no existing job's.

The keys of the first release always count. A key that was added later counts only if its value asks for different
behaviour than raygnn had before the key existed. The earlier behaviour is the key's default, unless `BEHAVED_AS` gives
another value.
"""

from collections.abc import Collection
from typing import Any

from raygnn.spec.fields import Section
from raygnn.spec.graph import Split, Synthetic
from raygnn.spec.job import Training
from raygnn.spec.model import Model
from raygnn.spec.tables import EdgeTable, Feature, LabelTable, NodeTable, PairTable, SplitTable
from raygnn.spec.task import Negatives, Task

BEHAVED_AS: dict[tuple[type[Section], str], Any] = {
    (Model, "edge_weight"): False,
    (Model, "trim"): False,
    (Training, "shard_by"): "partition",
    (Training, "hub_degree"): -1,
    (Training, "stored_sum"): False,
}
"""For a later key whose default changes what raygnn does: the value that gives the earlier behaviour."""

_FILES = "path format header delimiter comment charset decimal"
_LABELS = "label unlabelled label_separator time"
_FIRST_RELEASE: dict[type[Section], str] = {
    NodeTable: f"{_FILES} {_LABELS} scale missing id features duplicates",
    EdgeTable: f"{_FILES} {_LABELS} scale missing unknown_ids source target source_type target_type relation reverse "
    "weight features",
    Feature: f"{_FILES} scale missing column id columns encoding width separator",
    LabelTable: f"{_FILES} {_LABELS} unknown_ids id",
    SplitTable: f"{_FILES} unknown_ids id",
    PairTable: f"{_FILES} unknown_ids source target",
    Synthetic: "nodes degree features classes communities mixing signal seed",
    Split: "train val test seed by val_from test_from column table",
    Negatives: "uniform in_shard hard hard_per_edge",
    Task: "name target labels predict inference metric minimize loss class_weights balance transform negatives decoder "
    "ranking k",
    Model: "name hidden layers dropout heads bases embeddings import args",
    Training: "mode remote_neighbors init_from epochs batch_size num_neighbors eval_num_neighbors sampling shards lr "
    "embedding_lr weight_decay patience precision",
}


def settings_of(section: Section, without: Collection[str] = ()) -> dict[str, Any]:
    """Return the keys that count towards identity, with their values. Those in `without` are left out at any depth."""

    def plain(value: Any) -> Any:
        if isinstance(value, Section):
            return settings_of(value, without)
        return list(map(plain, value)) if isinstance(value, list) else value

    kind, settings = type(section), {}
    for name, field in kind.model_fields.items():
        key, value = field.alias or name, getattr(section, name)
        earlier = BEHAVED_AS.get((kind, key), field.get_default(call_default_factory=True))
        if key not in without and (key in _FIRST_RELEASE.get(kind, "").split() or value != earlier):
            settings[key] = plain(value)
    return settings
