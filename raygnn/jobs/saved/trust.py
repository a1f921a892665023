"""Decides which code may run when a run folder is opened.

Anyone may have written a run's files, so only the caller can grant trust, and never the files themselves.
"""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raygnn.models.code.sources import LIBRARIES, ModuleSearch, installed_folder
from raygnn.runs.folder.run_folder import MODEL, MODEL_SETTINGS, RESULT, UNFINISHED
from raygnn.spec.errors import InputError
from raygnn.spec.loading.variables import texts_in, variables_in
from raygnn.storage.folders import Location

if TYPE_CHECKING:
    from raygnn.jobs.job import Job
    from raygnn.spec.graph import PygDataset
    from raygnn.spec.job import JobSpec

TO_TRUST = "If you trust the run, pass --trust-code, or trust_code=True to raygnn.load_run or raygnn.predict"
_PLAIN_TEXT = re.compile(r"[\w .,+-]*")
_TYPE_NAMES = ("metadata", "in_channels", "embedding_types")  # Node and edge types may be called anything.


@dataclass(frozen=True)
class CallerContext:
    """The model, code folders and trust that the caller supplies when opening a run."""

    module: Any = None
    """The model, if it was given as an object."""
    folders: tuple[Path, ...] = ()
    """Where the caller's own code may be, besides the current folder and `sys.path`."""
    trusts_code: bool = False
    spec: "JobSpec | None" = None
    """The caller's job, if the run was opened through it. The model and dataset that it names are trusted."""
    read_job: "Callable[[], Job] | None" = None
    """For a run that came back from a cluster: loads the job that was sent, whose graph is this machine's copy."""

    def allows_model(self, import_path: str) -> bool:
        return self.trusts_code or (self.spec is not None and self.spec.model.import_path == import_path)

    def check_dataset(self, dataset: "PygDataset | None", run: Location) -> None:
        """Raise if only an untrusted run names this PyG dataset. PyG's datasets download files and unpickle them."""
        if dataset is not None and not self.trusts_code and (self.spec is None or self.spec.graph.pyg != dataset):
            raise InputError(
                f"graph.pyg: reading the graph of {run} again would call the dataset {dataset.dataset} and the "
                f"transforms that its spec.yaml names. Give your own job as the graph, with --graph. {TO_TRUST}"
            )


def is_outside(run: Location, file: Path) -> bool:
    """Tell whether a file is in no run folder. A run's hashes prove nothing about files that came with them."""
    place = run.resolve() if isinstance(run, Path) else None
    return not any(
        folder.resolve() == place
        or (
            (folder / RESULT).is_file()
            and any((folder / each / MODEL_SETTINGS).is_file() for each in (MODEL, UNFINISHED))
        )
        for folder in {*file.absolute().parents, *file.resolve().parents}
    )


def may_hold_torch_modules(module: str) -> bool:
    """Tell whether an installed module imports torch, PyG or raygnn, by reading its source.

    Importing it to find out would run it, and some installed modules are programs.
    """
    top, folder = module.partition(".")[0], installed_folder(module)
    if folder is None or top in sys.stdlib_module_names or "__main__" in module.split("."):
        return False
    if top in LIBRARIES:
        return True
    names = (top, f"{top}.py")
    files = ModuleSearch([folder], only_folders=True, allows=lambda file: file.relative_to(folder).parts[0] in names)
    return any(name.partition(".")[0] in LIBRARIES for file in files.walk([module]) for name, _ in file.imports)


def objection(make: Any, args: dict[str, Any], own_modules: set[str]) -> str | None:
    """Return why calling `make` with a run's arguments needs `trust_code`, or None if it does not."""
    from torch.nn import Module

    from raygnn.models.typed import TypedGNN

    while isinstance(make, partial):
        make = make.func
    if isinstance(make, type) and issubclass(make, Module):
        if getattr(inspect.getattr_static(make, "__init__"), "__module__", None) in {*own_modules, TypedGNN.__module__}:
            return None
        # Some library modules evaluate text as Python, as PyG's `Sequential` does, or fetch code from an address.
        for key, value in args.items():
            if any(text.is_credential for text in variables_in(value)):
                return f"its argument {key} would hand it one of your credentials"
            is_plain = key in _TYPE_NAMES or all(map(_PLAIN_TEXT.fullmatch, texts_in(value)))
            if not is_plain or any(text.startswith("trust_") for text in texts_in({key: value})):
                return f"its argument {key} may hold or fetch code"
        return None
    if inspect.isroutine(make) and getattr(make, "__module__", None) in own_modules:
        return None
    return "it is neither a torch module class nor a function in your own files"
