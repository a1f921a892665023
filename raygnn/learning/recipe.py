"""How to make a job's model. A recipe needs no torch until it is built, so the driver can hold one cheaply."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raygnn.spec.job import Model

PYG_CLASSES = {"sage": "GraphSAGE", "gcn": "GCN", "gat": "GAT", "gin": "GIN"}


@dataclass(frozen=True)
class Recipe:
    import_path: str
    args: dict[str, Any] | None
    """None for a module that was given as an object, whose arguments are not known."""
    built_in: str | None = None
    shipped: bytes | None = field(default=None, repr=False)
    """The user's class or module, pickled with its code. It travels to trainers, and is never stored."""


def built_in_recipe(model: "Model", layers: int, inputs: int, outputs: int) -> Recipe:
    assert model.name is not None
    args = {
        "in_channels": inputs,
        "hidden_channels": model.hidden,
        "num_layers": layers,
        "out_channels": outputs,
        "dropout": model.dropout,
    }
    if model.name == "gat":
        args["heads"] = model.heads
    return Recipe(f"torch_geometric.nn:{PYG_CLASSES[model.name]}", args, model.name)
