"""Finds the code that trained a run's model, or raises. Files are compared with the run's hashes before import."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from raygnn.jobs.saved.code_record import CODE, CodeRecord
from raygnn.jobs.saved.released_code import ReleasedCode
from raygnn.jobs.saved.trust import TO_TRUST, CallerContext, is_outside, may_hold_torch_modules, objection
from raygnn.models.code.definitions import Definitions
from raygnn.models.code.importing import isolate, isolated_package, serving
from raygnn.models.code.loaded import Outdated, as_running, assigned_from_outside, conflicts_with_loaded
from raygnn.models.code.running import RunningCode, python_version
from raygnn.models.code.sources import (
    ModuleSearch,
    SourceFile,
    Sources,
    hashes,
    imported_by_functions,
    imports_by_name,
    installed_folder,
    module_name,
)
from raygnn.models.config import ModelConfig
from raygnn.models.user.errors import users_code
from raygnn.models.user.shipping import find_in, import_if_there, moved_to
from raygnn.runs.folder.run_folder import MODEL_SETTINGS, WEIGHTS, model_folder, read_model_settings
from raygnn.runs.folder.saved_model import DAMAGED
from raygnn.spec.errors import InputError, listing
from raygnn.spec.loading.variables import changing_text, from_recorded
from raygnn.spec.task import check_import_path
from raygnn.storage.folders import Location


class SavedCode:
    """Resolves the import path in a run's model.json to code that is unchanged, and that the caller trusts."""

    def __init__(self, run: Location, result: Mapping[str, Any], caller: CallerContext) -> None:
        self._run, self._caller, self._saved = run, caller, model_folder(run, result)
        settings = read_model_settings(self._saved, "import", "args")
        self._is_finished = result["status"] == "succeeded"
        self._import_path, self._args = settings["import"], settings["args"]
        try:
            check_import_path(self._import_path, "import", "")
            self._record = CodeRecord.from_json(settings[CODE]) if CODE in settings else None
            self._recorded_folders = [Path(each) for each in settings.get("folders", ())]
            self._args = None if self._args is None else dict(self._args)
        except (ValueError, TypeError, AttributeError):
            raise InputError(f"{self._saved / MODEL_SETTINGS} {DAMAGED}") from None
        self._key = str(self._saved / MODEL_SETTINGS)
        self._module, _, self._name = self._import_path.partition(":")
        self._released = ReleasedCode(run, result, self._module, is_trusted=caller.trusts_code)

    def find(self) -> tuple[Any, ModelConfig]:
        """Return the class or function that builds the model, or the caller's module object, and its `ModelConfig`."""
        if self._caller.module is not None:
            return self._object(), ModelConfig(self._import_path, None)
        if self._args is None:
            raise InputError(
                f"The model of {self._run} was passed as an object ({self._import_path}), whose arguments are not "
                "known. Pass one like it: raygnn.load_run(path, model=...)"
            )
        make, own_modules = self._import()
        try:
            args = from_recorded(self._args, self._caller.spec and self._caller.spec.model.args)
        except LookupError as problem:
            raise InputError(
                f"{self._key}: the model's arguments came from the environment, and {problem}. Set it as it was for "
                "training"
            ) from None
        if not self._caller.allows_model(self._import_path) and (reason := objection(make, args, own_modules)):
            raise InputError(f"{self._key} names {self._import_path}, and {reason}. {TO_TRUST}")
        return make, ModelConfig(self._import_path, changing_text(args, str))

    def _import(self) -> tuple[Any, set[str]]:
        """Import the class or function that the run names. Return it, and the modules that were checked or trusted."""
        if self._record is not None and self._record.bytecode is not None:
            return self._from_memory(self._record), {self._module}
        if self._record is None and self._module == "__main__" and self._caller.allows_model(self._import_path):
            return find_in(sys.modules["__main__"], self._name, self._key), set()
        if self._record is None:
            is_there = self._module.partition(".")[0] in sys.stdlib_module_names or installed_folder(self._module)
            is_installed = bool(is_there) and not any(self._own_sources([self._module]))
        else:
            is_installed = self._module not in map(module_name, self._record.files)
        if is_installed:
            return self._from_installed(), set()
        sources, is_callers = self._recorded_sources(self._record) if self._record else self._released_sources()
        package = "" if is_callers and _can_import_plainly(sources) else f"{isolate(sources)}."
        with users_code(), serving({} if package else sources):
            module = importlib.import_module(package + self._module)
        return find_in(module, self._name, self._key), {package + name for name in sources}

    def _from_installed(self) -> Any:
        if not self._caller.allows_model(self._import_path) and not may_hold_torch_modules(self._module):
            raise InputError(
                f"{self._key} names {self._import_path}, which is no torch module of an installed package. "
                f"Install its package if that is missing. {TO_TRUST}"
            )
        with users_code():
            module = import_if_there(self._module)
        if module is None:
            raise InputError(f"{self._key} names {self._import_path}, which is not installed. Install its package")
        return find_in(module, self._name, self._key)

    def _from_memory(self, record: CodeRecord) -> Any:
        """Return a class that was defined in a script or a notebook. This process must have defined it too."""
        make = vars(sys.modules.get(self._module, sys)).get(self._name)
        if make is None:
            raise InputError(
                f"{self._run} trained with {self._import_path}, of a script or a notebook, which no run keeps. Define "
                "it as it was, and open the run in that process"
            )
        self._check_in_memory(record, RunningCode.of(make, self._module, self._caller.folders))
        return make

    def _object(self) -> Any:
        """Return the caller's module object, after checking that its code is what trained.

        If the job that trained the object has since reloaded its modules, return a copy that uses the run's saved
        source.
        """
        try:
            self._check_object()
        except InputError:
            record, caller = self._record, self._caller
            if record and not record.withheld and caller.spec is not None and caller.trusts_code:
                moved = moved_to(caller.module, self._copies(record))
                if all(isolated_package(each.__module__) for each in Definitions.of(moved).functions):
                    return moved
            raise
        return self._caller.module

    def _check_object(self) -> None:
        given, record = self._caller.module, self._record
        if record is not None:
            self._check_in_memory(record, RunningCode.of(given, type(given).__module__, self._caller.folders))
        elif self._args is not None and installed_folder(self._module) is None:
            matches = {self._released.matches(x, self._searches()[-1]) for x, _ in self._own_sources([self._module])}
            if matches == {False}:
                raise self._changed([f"The code of {self._import_path}, or of the job's loss or metrics,"])

    def _check_in_memory(self, record: CodeRecord, code: RunningCode) -> None:
        """Raise if `code` differs from the run's record.

        A class may move between a notebook and a file, so only the files that both have must be the same.
        """
        now = hashes(code.sources)
        changed = [name for name, digest in record.files.items() if now.get(name, digest) != digest]
        is_in_same_files = self._module in code.sources and now == record.files
        if record.bytecode is None:
            if changed or (record.files and not record.files.keys() & now.keys()):
                raise self._changed(changed or [self._import_path], "Leave out model=, or use")
        elif changed or (record.python == python_version() and record.bytecode != code.digest):
            raise self._changed(changed or [self._import_path])
        elif record.bytecode != code.digest and not (self._caller.trusts_code or is_in_same_files):
            raise InputError(
                f"{self._run} trained on Python {record.python}, so the code of {self._import_path} cannot be compared "
                "with yours. Use that Python, or if the code is the same, pass trust_code=True to raygnn.load_run"
            )

    def _changed(self, names: list[str], remedy: str = "Use") -> InputError:
        copy = (
            f", of which {self._saved / CODE} has the files"
            if self._record and self._record.files.keys() >= {*names}
            else ""
        )
        weights = f". To put the weights in other code, load {self._saved / WEIGHTS} with safetensors"
        return InputError(
            f"{listing(names, 5)} is not as it was when {self._run} trained. {remedy} the code of that time{copy}"
            + weights * self._is_finished
        )

    def _searches(self) -> list[ModuleSearch]:
        """Return where to look: the caller's files, their imported modules and, with trust, the run's own folders."""
        folders = [*self._caller.folders, Path.cwd()]

        def allows(file: Path) -> bool:
            return is_outside(self._run, file)

        searches = [ModuleSearch(folders, allows=allows), ModuleSearch(folders, loaded_first=True, allows=allows)]
        return searches + [ModuleSearch([*self._recorded_folders, *folders])] * self._caller.trusts_code

    def _own_sources(self, modules: list[str]) -> Iterator[tuple[Sources, bool]]:
        """Yield the sources that each search finds, and whether the caller's own imports would find the same."""
        on_disk, in_memory, *recorded = self._searches()
        if self._module in (sources := on_disk.collect(modules)):
            yield sources, True
        with suppress(Outdated):
            if self._module in (sources := as_running(in_memory.collect(modules))):
                yield sources, True
        for search in recorded:
            if self._module in (sources := search.collect(modules)):
                yield sources, False

    def _recorded_sources(self, record: CodeRecord) -> tuple[Sources, bool]:
        """Return the first of `_own_sources` that has the recorded hashes or else, with trust, the run's copies."""
        found = []
        for sources, is_callers in self._own_sources([self._module, *map(module_name, record.files)]):
            if not record.differences(sources):
                return sources, is_callers
            found.append(sources)
        if found and (changed := [name for name in record.differences(found[0]) if name in hashes(found[0])]):
            problem = f"{listing(changed, 5)} here is not as it was when {self._run} trained"
        elif found:
            problem = f"{self._run} trained with {listing(record.differences(found[0]), 5)}, which was not found here"
        else:
            problem = f"{self._run} trained with {self._import_path}, which is not among your own files here"
        if record.withheld:
            raise InputError(
                f"{problem}. The run has no copy of {listing(record.withheld)}, the script that started it. Open the "
                "run from a folder that has the code of that time"
            )
        if not self._caller.trusts_code:
            raise InputError(f"{problem}. The code that trained is in {self._saved / CODE}. {TO_TRUST}")
        return self._copies(record), False

    def _copies(self, record: CodeRecord) -> Sources:
        """Read the run's copies of the source files, and check their hashes."""
        sources, folder = {}, self._saved / CODE
        with folder.first_contact():
            for name in record.files:
                with suppress(FileNotFoundError):
                    module = module_name(name)
                    sources[module] = SourceFile(module, name.endswith("/__init__.py"), folder.read(name))
        for name in record.differences(sources):
            raise InputError(f"{folder / name} {DAMAGED}")
        return sources

    def _released_sources(self) -> tuple[Sources, bool]:
        """Find the sources for a run of raygnn 0.1, which has only a fingerprint of its code and no copy."""
        found, search = list(self._own_sources([self._module])), self._searches()[-1]
        matches = [self._released.matches(sources, search) for sources, _ in found]
        for wanted in (True, None) if self._caller.allows_model(self._import_path) else (True,):
            if wanted in matches:
                return found[matches.index(wanted)]
        if None in matches or self._module == "__main__":
            raise InputError(f"{self._run} has too little record of {self._import_path} to check yours. {TO_TRUST}")
        elsewhere = f"It names {listing(self._recorded_folders)} as the code's folder. {TO_TRUST}"
        hint = "" if self._caller.trusts_code or not self._recorded_folders else f". {elsewhere}"
        if found:
            raise InputError(f"{self._changed([f'The code of {self._import_path}'])}{hint}")
        raise InputError(
            f"{self._run} trained with {self._import_path}, which is neither installed nor among your own files here, "
            f"and has no copy of it. Open the run from the folder that has that code{hint}"
        )


def _can_import_plainly(sources: Sources) -> bool:
    """Tell whether importing `sources` under their own names, without isolation, would run exactly this text.

    That is preferred, since the model's classes are then the ones that the caller imports, and can be pickled.
    """
    if (
        imports_by_name(sources)
        or any(map(conflicts_with_loaded, sources.values()))
        or imported_by_functions(sources) - sys.modules.keys()
    ):
        return False
    with suppress(Outdated):
        return as_running(sources) == sources and not assigned_from_outside(sources)
    return False
