"""Collects the scores that trainers send, and writes them under the user's ids and in the order of the input."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.graph.format.manifest import SPLITS, Manifest, target_file
from raygnn.graph.format.store_files import confirm_unchanged, fetched
from raygnn.graph.format.user_ids import UserIds
from raygnn.runs.predictions.columns import PredictionColumns, vectors
from raygnn.runs.predictions.destination import EMBEDDINGS, type_folder
from raygnn.runs.predictions.reader import CLASSES_KEY, POSITIVE_KEY
from raygnn.runs.predictions.spool import Spool, part_name
from raygnn.runs.predictions.stream import Stream
from raygnn.sampling.schedule.steps import node_type_of
from raygnn.storage.atomic import draft_in
from raygnn.storage.folders import LocalFolder, Location
from raygnn.storage.locations import open_folder
from raygnn.storage.npy import take_in_windows
from raygnn.tasks.registry import task_for


class PredictionWriter:
    """Collects scores and embeddings in temporary files, and writes them as Parquet in `finish`.

    The top k links come in order, so they are written as they come.
    """

    def __init__(
        self,
        store: Location,
        manifest: Manifest,
        task: str,
        output: Location,
        asked: Mapping[str, np.ndarray] | None = None,
        positive: int | None = None,
    ) -> None:
        """`task` is the task's name, and `positive` the index of the positive class.

        `asked` has the seeds that `raygnn predict` was asked for, if those are not the store's own.
        """
        self._store, self._manifest, self._folder = store, manifest, open_folder(output)
        self._closing, self._asked, self._positive = ExitStack(), asked, positive
        self._files = self._closing.enter_context(fetched(store, manifest, manifest.id_files()))
        self._drafts = self._folder.drafts
        self._drafts.mkdir(parents=True, exist_ok=True)
        self._ids = {each: UserIds(self._files, manifest, each) for each in manifest.targets.node_types}
        count = sum(map(manifest.targets.size, SPLITS)) if asked is None else len(asked["node"])
        self._task, self._embeddings = task_for(task, manifest.targets), dict[int, Spool]()
        self._scores: Spool | Stream
        if asked is not None and "target" not in asked:
            self._scores = Stream(self._table, self._drafts, self._closing)
        else:
            self._scores = Spool(count, self._table, self._drafts, self._closing)

    def add(self, split: str, rows: np.ndarray, scores: np.ndarray) -> None:
        """Take the scores of some rows of a split, or the embeddings of some nodes if `split` names a node type."""
        if (node_type := node_type_of(split)) is None:
            in_input = rows if self._asked else take_in_windows(self._array(split, "row"), rows)
            self._scores.add(in_input, rows.astype(np.int64) * len(SPLITS) + SPLITS.index(split), scores)
            return
        if node_type not in self._embeddings:
            count, table = self._manifest.node_types[node_type].count, partial(self._embedding_table, node_type)
            self._embeddings[node_type] = Spool(count, table, self._drafts, self._closing)
        self._embeddings[node_type].add(rows, rows, scores)

    def finish(self) -> Iterator[int]:
        """Write all files as a draft, check that the store has not changed, and move them to the output folder.

        After each piece of that work, yield the number of rows that it wrote.
        """
        with draft_in(self._drafts) as draft:
            yield from self._scores.write(draft)
            if not any(draft.glob("*.parquet")):
                nothing = self._table(np.empty(0, np.int64), np.empty((0, self._task.score_width), np.float32))
                pq.write_table(nothing, draft / part_name(0))
            for node_type, spool in self._embeddings.items():
                folder = draft / EMBEDDINGS / type_folder(self._manifest.node_types[node_type].name)
                yield from spool.write(folder)
            confirm_unchanged(self._store, self._manifest)
            for name in sorted(LocalFolder(draft).sizes()):
                self._folder.take(name, draft / name)
                yield 0
        self._closing.close()

    def _array(self, split: str, name: str) -> np.ndarray:
        return self._files.map(target_file(split, name))

    def _table(self, tags: np.ndarray, scores: np.ndarray) -> pa.Table:
        """Look some seeds up, and return their predictions. A tag has a seed's split and its row there."""
        rows, split = np.divmod(tags, len(SPLITS))
        if self._asked:
            seeds = {name: values[rows] for name, values in self._asked.items()}
        else:
            names = [
                name
                for name in ("node", "target", "relation", "time")
                if target_file("other", name) in self._manifest.files
            ]
            seeds = {name: np.empty(len(rows), self._array("other", name).dtype) for name in names}
            for code, each in enumerate(SPLITS):
                inside = np.flatnonzero(split == code)
                for name, values in seeds.items():
                    values[inside] = take_in_windows(self._array(each, name), rows[inside])
        columns = PredictionColumns(self._manifest, self._task, self._ids, self._positive).of(seeds, split, scores)
        classes = self._manifest.targets.classes
        positive = None if self._positive is None else classes[self._positive]
        return pa.table(columns, metadata={CLASSES_KEY: json.dumps(classes), POSITIVE_KEY: json.dumps(positive)})

    def _embedding_table(self, node_type: int, rows: np.ndarray, values: np.ndarray) -> pa.Table:
        return pa.table({"id": self._ids[node_type].of_input_ids(rows), "embedding": vectors(values)})
