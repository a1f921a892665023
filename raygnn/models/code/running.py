"""Collects the source code of a model, loss or metric that is in memory."""

import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raygnn.models.code.definitions import Definitions, is_user_module
from raygnn.models.code.importing import isolated_package, isolated_sources, plain_name
from raygnn.models.code.loaded import as_running
from raygnn.models.code.sources import ModuleSearch, Sources, imports_by_name


@dataclass(frozen=True)
class RunningCode:
    """The user's source files behind a model, loss or metric, as they were when they were imported."""

    plain: Sources
    """The modules that were imported under their usual names."""
    isolated: list[Sources]
    """The modules of each package that `importing.isolate` made."""
    digest: str | None
    """A hash of the bytecode, for what no file fully describes: a module object, or code in a script or a notebook."""

    @classmethod
    def of(
        cls,
        given: Any,
        module: str,
        folders: tuple[Path, ...],
        allows: Callable[[Path], bool] = lambda path: True,
        arguments: Collection[str] = (),
    ) -> "RunningCode":
        """Collect the code of `given`, which was taken from `module`. Only files that `allows` accepts are read.

        `arguments` are the strings among a model's arguments. They may name further modules, which the model imports
        while it is built.
        """
        definitions = Definitions.of(given)
        names = {module, *definitions.modules}
        packages = sorted({package for name in names if (package := isolated_package(name))})
        search = ModuleSearch([*folders, Path.cwd()], loaded_first=True, allows=allows)
        plain = search.collect(name for name in names if not isolated_package(name))
        isolated = list(map(isolated_sources, packages))
        is_dynamic = any(map(imports_by_name, (plain, *isolated)))
        named = [text for text in arguments if re.fullmatch(r"[\w.]+(:[\w.]+)?", text) and (is_dynamic or ":" in text)]
        plain |= search.collect(text.partition(":")[0] for text in named)
        has_file = module in plain or any(plain_name(module) in each for each in isolated)
        is_object = hasattr(type(given), "state_dict")
        needs_digest = is_object or (is_user_module(module) and not has_file)
        digest = Definitions.of(given, is_built=is_object).digest() if needs_digest else None
        return cls(as_running(plain, definitions.functions), isolated, digest)

    @property
    def sources(self) -> Sources:
        return self.plain | {name: file for each in self.isolated for name, file in each.items()}


def python_version() -> str:
    """Return Python's major and minor version. Bytecode digests can be compared only within one such version."""
    return f"{sys.version_info.major}.{sys.version_info.minor}"
