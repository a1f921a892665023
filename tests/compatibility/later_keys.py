"""A pytest plugin that adds a key with a default to every section of the spec, as a later release would."""

from pydantic.fields import FieldInfo

from raygnn.spec.fields import Section
from raygnn.spec.job import JobSpec, Training


def _add_key(section):
    for each in section.__subclasses__():
        each.__pydantic_fields__["later"] = FieldInfo(annotation=int, default=7)
        _add_key(each)


_add_key(Section)
JobSpec.model_rebuild(force=True)
assert Training().model_dump()["later"] == 7
