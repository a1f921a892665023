"""What a plan tells the user: where the graph is held, and what was given up for lack of memory or cores."""

from collections.abc import Iterable, Iterator, Sequence

from raygnn.planning.memory.estimates import Estimates
from raygnn.planning.placement.layout import MemoryTuning, NodePlan
from raygnn.spec.errors import counted, listing
from raygnn.spec.job import Resources
from raygnn.spec.units import format_size


def notes_on_graph(plans: Sequence[NodePlan], estimates: Estimates, resources: Resources) -> list[str]:
    """Say where each node's trainers sample. For CPU trainers, the host goes without saying."""
    has_choice, device = estimates.on_gpus and estimates.full_graph is None, "GPU" if estimates.on_gpus else "CPU"
    told = [plan for plan in plans if plan.tuning.device_edges or (has_choice and plan.numbers("trainer"))]
    notes = [f"On {nodes}, {text}." for nodes, text in _grouped((plan, _place(plan, device)) for plan in told)]
    if resources.samplers not in ("auto", 1) and any(plan.tuning.device_edges for plan in plans):
        notes.append("A trainer that holds the edges has one sampler. resources.samplers is for graph_on: host.")
    return notes


def notes_on_memory(plans: Sequence[tuple[NodePlan, MemoryTuning]]) -> list[str]:
    """Say where each node's plan falls short of the tuning that was wanted for it."""
    texts = ((plan, text) for plan, wanted in plans for text in _reductions(wanted, plan.tuning))
    return [f"Memory is short on {nodes}: {text}." for nodes, text in _grouped(texts)]


def notes_on_cores(plans: Sequence[NodePlan], resources: Resources) -> list[str]:
    """Say where trainers have fewer cores than the job asks for, or must share them with other programs."""
    texts, asked = [], resources.cpus_per_trainer
    for plan in (plan for plan in plans if plan.numbers("trainer")):
        if asked != "auto" and plan.cores < asked:
            texts.append((plan, f"a trainer has {counted(plan.cores, 'core')} instead of {asked}"))
        used, node = min(plan.node.cpus, plan.cores * len(plan.numbers("trainer"))), plan.node
        if node.usable_cpus + node.other_jobs.cpus <= used - 1:
            texts.append((plan, "the trainers share some with other programs"))
    return [f"Cores are short on {nodes}: {text}." for nodes, text in _grouped(texts)]


def _grouped(texts: Iterable[tuple[NodePlan, str]]) -> Iterator[tuple[str, str]]:
    """Yield each different text once, after the nodes that it is true of."""
    names: dict[str, list[str]] = {}
    for plan, text in texts:
        names.setdefault(text, []).append(plan.node.name)
    for text, nodes in names.items():
        yield f"node{'s' * (len(nodes) > 1)} {listing(nodes, 4)}", text


def _place(plan: NodePlan, device: str) -> str:
    if not plan.tuning.device_edges:
        return f"neighbours are sampled on the host, since {plan.why_host or 'resources.graph_on is host'}"
    if plan.device_share >= 1:
        return f"each trainer holds the whole graph on its {device}, and samples and gathers there"
    edges, share = f"each trainer holds the edges on its {device}, and samples there", plan.device_share
    if not share:
        return f"{edges}. The features come from the host"
    return f"{edges}. It holds {min(0.99, max(0.01, share)):.0%} of the features, and the rest come from the host"


def _reductions(wanted: MemoryTuning, got: MemoryTuning) -> Iterator[str]:
    if got.device_cache < wanted.device_cache:
        yield f"a trainer holds {format_size(got.device_cache)} of features, not {format_size(wanted.device_cache)}"
    if got.cache < wanted.cache and not got.whole_store:
        yield f"the cache is {format_size(got.cache)} a trainer instead of {format_size(wanted.cache)}"
    if wanted.tables and got.tables < wanted.tables:
        yield f"any activations beyond {format_size(got.tables)} a trainer go to disk"
    if got.prefetch < wanted.prefetch:
        yield f"prefetch is {got.prefetch} instead of {wanted.prefetch}"
    if got.samplers < wanted.samplers:
        yield f"a trainer has {counted(got.samplers, 'sampler')} instead of {wanted.samplers}"
    if got.features_on_disk:
        yield "features stay on disk"
