"""The base class and the value types that the schema's sections share."""

import math
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from raygnn.spec.errors import InputError
from raygnn.spec.units import GB, parse_budget, parse_size
from raygnn.spec.uris import split_uri

_LONGEST_SIZE = 32


class KeyProblem(ValueError):
    """Raised by a section's validator to blame one of its keys, so that the message has that key's line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """The base class of every section of a job: an immutable pydantic model that refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        """Expand the section's short form, if it has one, to a mapping: `model: gat` means `model: {name: gat}`."""
        return given

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, given: Any) -> Any:
        return cls.spelled_out({} if given is None else given)


def local_path(value: Any, folder: Path) -> Path:
    """Return an absolute local path, resolving a relative one against `folder`. Refuse a URI."""
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError(f"expected a path, not {value!r}")
    if "://" in str(value):
        raise ValueError(f"{value} is a URI. Give a path on the machine where the job starts")
    try:
        return (folder / Path(value).expanduser()).resolve()
    except RuntimeError as error:
        raise ValueError(f"cannot resolve {value}: {error}") from None


def location(value: Any, folder: Path) -> Path | str:
    """Return a local path, or a bucket's URI as text."""
    if isinstance(value, str) and "://" in value:
        uri = re.sub(r"(?<=[^:/])/+$", "", value.strip())
        split_uri(uri)
        return uri
    if re.match(r"(s3|gs):/", str(value)):  # pathlib collapses a URI's two slashes into one.
        raise ValueError(f"{value} has lost a slash. Write the URI with ://, and in Python as a str")
    return local_path(value, folder)


def given_location(given: str | os.PathLike[str], key: str = "") -> Path | str:
    """Resolve a path or URI from a function's or command's argument, relative to the working directory."""
    try:
        return location(os.fspath(given), Path.cwd())
    except ValueError as error:
        raise InputError(f"{key}: {error}" if key else str(error)) from None


def input_path(value: Any, info: ValidationInfo) -> Path:
    """Resolve a local path relative to the job file's folder, or to the working directory if there is no file."""
    return local_path(value, _job_folder(info))


class InMemory:
    """Wraps a table that was given as an object, such as a DataFrame, so that it is not compared, copied or saved."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __repr__(self) -> str:
        return f"a {type(self.table).__name__} in memory"


class RayDataset(InMemory):
    """Wraps a Ray Dataset. Tables that are given the same one are the same table, as with a path."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RayDataset) and other.table is self.table

    def __hash__(self) -> int:
        return id(self.table)

    def __repr__(self) -> str:
        return "a Ray Dataset"


def is_ray_dataset(value: Any) -> bool:
    """Tell without importing Ray, which whoever has a Dataset has imported already."""
    return isinstance(value, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def _table_paths(value: Any, info: ValidationInfo) -> Any:
    if is_ray_dataset(value):
        return RayDataset(value)
    if isinstance(value, list) and any(map(is_ray_dataset, value)):
        raise ValueError("give one Ray Dataset. Its union method joins several")
    if isinstance(value, list) and value:
        return [_input_location(each, info) for each in value]
    if hasattr(value, "__arrow_c_stream__"):
        return InMemory(value)
    return value if value is None or isinstance(value, InMemory) else _input_location(value, info)


def seconds(moment: float | str) -> float:
    """Return a time as a float: a number unchanged, or a date as Unix seconds (in UTC unless it has an offset)."""
    with suppress(ValueError):
        return float(moment)
    with suppress(ValueError):
        parsed = datetime.fromisoformat(str(moment))
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    from raygnn.spec.dates import parse_date  # Imported late, since it loads pyarrow.

    return parse_date(str(moment))


def _moment(value: Any) -> Any:
    value = value.isoformat() if isinstance(value, date) else _not_boolean(value)
    with suppress(TypeError, OverflowError):
        if math.isfinite(seconds(value)):
            return value
    raise ValueError(f"expected a number or a date like 2024-01-31, not {value!r}")


def duration(span: float | str) -> float:
    """Return a number unchanged, or a span such as `30 days` or `12h` in seconds."""
    with suppress(ValueError):
        return float(span)
    if match := re.fullmatch(
        r"(\d+\.?\d*)\s*(s|min|h|d|w|(?:second|minute|hour|day|week)s?)", str(span).strip().lower()
    ):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}[match[2][0]]
    return math.nan


def _duration(value: Any) -> Any:
    if not isinstance(_not_boolean(value), int | float | str) or not 0 < duration(value) < math.inf:
        raise ValueError(f"expected a span such as 30 days or 12 hours, or a number above 0, not {value!r}")
    return value


def _input_location(value: Any, info: ValidationInfo) -> Path | str:
    return location(value, _job_folder(info))


def _job_folder(info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder") or Path.cwd()


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


@dataclass(frozen=True)
class AtMost:
    """An upper bound for an `Annotated` number, whose error message includes a `remedy`. It lets `auto` through."""

    limit: int
    remedy: str = "Lower it"

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(schema) | {"maximum": self.limit}

    def _check(self, value: Any) -> Any:
        if value != "auto" and value > self.limit:
            raise ValueError(f"may be {self.limit:,} at most. {self.remedy}")
        return value


def _short_size(value: str) -> str:
    if len(value) > _LONGEST_SIZE:
        raise ValueError(f"a size may have {_LONGEST_SIZE} characters at most. Write it like 8GB")
    return value


def checked_size(value: str) -> str:
    parse_size(_short_size(value))
    return value


def _size_or_auto(value: str) -> str:
    return value if value == "auto" else checked_size(value)


def _budget(value: str) -> str:
    if parse_budget(_short_size(value), whole=GB) == 0:
        raise ValueError("must be more than nothing")
    return value


def _count_or_auto(value: Any) -> Any:
    if value != "auto" and (not str(value).isdigit() or int(value) < 1):
        raise ValueError(f"expected auto or a whole number from 1 up, not {value!r}")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | dict) else value


Listed = BeforeValidator(_listed)
"""Lets a single value stand for a list of one."""
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Positive = Annotated[Whole, Field(ge=1)]
Count = Annotated[Whole, Field(ge=1, lt=2**31)]
CountOrAuto = Annotated[int | Literal["auto"], BeforeValidator(_count_or_auto)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
Share = Annotated[Number, Field(ge=0, le=1)]
Seconds = Annotated[Number, Field(gt=0)]
SizeOrAuto = Annotated[str, AfterValidator(_size_or_auto)]
Budget = Annotated[str, AfterValidator(_budget)]
InputPath = Annotated[Path, BeforeValidator(input_path)]
TablePaths = Annotated[Any, BeforeValidator(_table_paths)]
"""A table's `path`: a file, folder or glob pattern, local or in a bucket; a list of those; or an `InMemory` table."""
Moment = Annotated[int | float | str, BeforeValidator(_moment)]
"""A point in time: a number, or a date as text."""
Duration = Annotated[int | float | str, BeforeValidator(_duration)]
"""A span of time: a number in the units of the times, or text with a unit."""
InputLocation = Annotated[Path | str, BeforeValidator(_input_location)]
OutputPath = Annotated[Path | str, BeforeValidator(lambda value: location(value, Path.cwd()))]
