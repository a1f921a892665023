"""Find how a PyG layer can be split into message, aggregation and update, by asking each built-in model."""

from typing import Any

from raygnn.models.builtin.base import all_models
from raygnn.models.ops.convolution import Convolution


def convolution(layer: Any, arguments: dict[str, Any]) -> Convolution:
    """Return `layer` split if that is exact, and else as it is. `arguments` are its own beside `x` and `edge_index`."""
    has_hooks = any(each._forward_pre_hooks or each._forward_hooks for each in layer.modules())
    if all(value is None for value in arguments.values()) and layer.flow == "source_to_target" and not has_hooks:
        for model in all_models().values():
            if (split := model.layerwise(layer)) is not None:
                return split
    return Convolution(layer, arguments)
