"""Checks that a model gets what it needs from a job, and uses what the job gives it."""

from bisect import bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING

from raygnn.graph.format.manifest import Manifest
from raygnn.models.builtin.base import all_models, heterogeneous_models
from raygnn.models.traits import ModelTraits
from raygnn.planning.memory.workload import ShardShape
from raygnn.spec.errors import InputError, alternatives, counted, listing
from raygnn.spec.job import JobSpec
from raygnn.telemetry.events import EventLog
from raygnn.training.messages import TrainerSetup

if TYPE_CHECKING:
    from raygnn.jobs.job import Job

_LARGEST_EXACT = {"float32": 2**24, "float16": 2**11, "bfloat16": 2**8}


def check_model(job: "Job", setup: TrainerSetup) -> list[str]:
    """Raise if a training job would produce a wrong model. Otherwise return notes on the model for the log."""
    spec, traits, manifest = job.spec, job.traits(setup.manifest), setup.manifest
    if setup.model_config.is_mlp:
        return ["model.layers is 0, so the model sees each node's own inputs, and no edge carries a message."]
    name, notes = _name(spec), _check_edge_features(spec, setup, traits)
    if any(setup.dims.edge_weights) and not setup.schedule.weighs_messages and _takes_all(spec, setup):
        users = alternatives([each for each, model in all_models().items() if model.uses_edge_weights])
        notes.append(
            f"{name} does not use the edges' weights, and this job does not sample by them. {users} uses them."
        )
    if setup.needs_weighted_degrees:
        notes.append(f"{name} multiplies messages by the edges' weights. model.edge_weight: false leaves them out.")
    if traits is None or traits.call is None:
        return notes
    check_hops(spec, traits.hops)
    _check_indices(name, traits, manifest)
    if traits.is_cut_off and traits.call.by_type and spec.graph.undirected is None and not spec.graph.store:
        wanted = listing(setup.dims.node_types[each] for each in setup.dims.wanted)
        into = listing(str(each) for each in manifest.edge_names)
        raise InputError(
            f"model: no message reaches {wanted} in {name}. The graph's edge types are {into}. Give the model a layer "
            f"for one that leads to {wanted}, or set graph.undirected: false to train it without"
        )
    if traits.hops == spec.num_layers != 2 and not (spec.training.hops or spec.training.is_full_graph):
        notes.append(f"{name} looks {counted(traits.hops, 'hop')} away, so the fan-outs are {spec.num_neighbors}.")
    if any(setup.dims.edge_relations) and traits.call.by_type and "edge_type" not in traits.call.parts:
        raise InputError(
            f"model: {name} takes no edge_type_dict, so it cannot tell apart the relations in a column. Have forward "
            "take that, or build the store with graph.relations: types"
        )
    if not (traits.call.by_type or "edge_type" in traits.call.parts) and len(setup.dims.relations) > 1:
        notes.append(f"{name} takes no edge_type, so it gets the edges of all types in one edge_index.")
    if traits.call.without_reverses:
        notes.append(f"{name} does not take the rev_ edge types, so it is not given them.")
    return notes


def check_hops(spec: JobSpec, hops: int) -> None:
    """Raise if the job samples fewer hops than a user's model needs, unless `model.layers` asks for that."""
    if hops > spec.num_layers and spec.model.layers is None and not spec.training.is_full_graph:
        raise InputError(
            f"training.num_neighbors: {_name(spec)} looks {hops} hops away, but the job has "
            f"{counted(spec.num_layers, 'fan-out')}. Give {hops}, or set model.layers to {spec.num_layers} to cut its "
            "neighbourhoods off there"
        )


def tell_if_untrimmed(spec: JobSpec, setup: TrainerSetup, shard: ShardShape, events: EventLog) -> None:
    """Say why a user's model runs on every node of its sampled subgraphs, and what that costs, if it does."""
    trimming = setup.model_config.trimming
    if trimming is None or trimming.obstacle is None:
        return
    *needed, sampled = shard.nodes
    times = round(len(needed) * sampled / max(1, sum(needed)), 1)
    events.emit("untrimmed", reason=trimming.obstacle, rows=times)
    what = f"{_name(spec)} is not trimmed{' in evaluation' if trimming.training else ''}"
    events.say(f"{what}, so its layers compute {times:g} times the rows that are needed: {trimming.obstacle}.")


def _name(spec: JobSpec) -> str:
    return spec.model.name or str(spec.model.import_path).rpartition(":")[2]


def _takes_all(spec: JobSpec, setup: TrainerSetup) -> bool:
    """Tell whether edge weights are on and every neighbour is taken, so that the weights cannot affect sampling."""
    fan_outs = [each for hop in setup.schedule.num_neighbors for each in (hop if isinstance(hop, list) else [hop])]
    return spec.model.edge_weight and (spec.training.is_full_graph or max(fan_outs) < 0)


def _check_edge_features(spec: JobSpec, setup: TrainerSetup, traits: ModelTraits | None) -> list[str]:
    """Return a note if the model ignores the graph's edge features, or raise if the job lists them in a table.

    Features that come with arrays may simply be left unused. Listing them in an edge table contradicts the model.
    """
    is_used = setup.model_config.is_typed if traits is None else traits.uses_edge_features or not traits.runs
    seeds, graph = setup.manifest.targets.edges, spec.graph
    if is_used or not any(setup.dims.edge_features):
        return []
    unused = f"{_name(spec)} does not use the edges' features"
    built_in = f"Choose {alternatives(heterogeneous_models())}, which do"
    model = built_in if traits is None else "Have forward take and use edge_attr"
    if spec.model.edge_age:
        raise InputError(f"model.edge_age: {unused}. {model}, or remove the key")
    if seeds and seeds.features:
        return [f"{unused} in its messages. Each seed's own go to the decoder."]
    if not graph.edge_tables:
        return [f"{unused}."]
    raise InputError(f"model: {unused}. {model}, or remove them from the edge table")


def _check_indices(name: str, traits: ModelTraits, manifest: Manifest) -> None:
    """Raise if the model uses features as integers, and the store has scaled them or may have rounded them."""
    assert traits.call is not None
    whole = [manifest.node_types[each].features.groups for each in traits.call.integer_x]
    whole += [each.columns.features for each in manifest.edge_types if traits.call.integer_attr]
    groups = [group for each in whole for group in each]
    for lookup in traits.lookups:
        at, of_edges = lookup.type_index, lookup.of_edges
        own = manifest.edge_types[at].columns.features if of_edges else manifest.node_types[at].features.groups
        groups += own[bisect_right(list(accumulate(each.width for each in own)), lookup.column) :][:1]
        dtype = "float32" if of_edges else manifest.node_types[at].features.dtype
        if lookup.table_rows - 1 > _LARGEST_EXACT[dtype]:
            remedy = "Split the index over two columns" if dtype == "float32" else "Set graph.feature_dtype to fp32"
            raise InputError(
                f"model: {name} looks a feature up in a table of {lookup.table_rows:,} rows, but {dtype} holds whole "
                f"numbers exactly only up to {_LARGEST_EXACT[dtype]:,}. {remedy}"
            )
    if scaled := [group.name for group in groups if group.rule and group.rule.scale not in (None, "none")]:
        raise InputError(
            f"model: {name} takes {listing(dict.fromkeys(scaled))} as integers, but the store has scaled numbers "
            f"there. Set scale: none on that table, or on the feature, as in {{column: {scaled[0]}, scale: none}}"
        )
