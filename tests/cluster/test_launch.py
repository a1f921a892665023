"""`raygnn.launch` with real actors. What overlapped is read from the actors' own clocks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

import raygnn
from raygnn import ActorSpec
from tests.support import forks
from tests.support.loaders import Loader, most_at_once

pytestmark = pytest.mark.slow


@pytest.fixture
def head():
    """The options of a small process on the head."""
    return {"label_selector": {"market": "on-demand"}, **forks.actor_options("ray")}


def spans(group):
    return ray.get([actor.span.remote() for actor in group.actors])


def test_starts_are_staggered_and_the_rendezvous_waits_for_the_slowest(cluster, head):
    seconds = [2, 0.5, 0.5, 0.5]
    specs = [ActorSpec(Loader, (300, each), peak="400MB", steady="80MB", options=head) for each in seconds]
    with raygnn.launch(specs, memory_per_node="1100MB", then="meet") as group:
        assert most_at_once(spans(group)) <= 2
        assert min(ray.get([actor.met.remote() for actor in group.actors])) > max(end for _, end in spans(group))
        names = [g["name"] for g in ray.util.placement_group_table().values() if g["state"] == "CREATED"]
        assert len(names) == 5 and not any("start-up" in name for name in names)

        old = group.actors[1]
        ray.kill(old)
        assert group.replace(1) is group.actors[1] is not old
        assert spans(group)[1][0] > spans(group)[0][1]


def test_a_peak_is_learned_from_the_first_to_start(cluster, head, tmp_path):
    decorated = ray.remote(num_cpus=0.1, **head)(Loader)
    with raygnn.launch(
        [ActorSpec(decorated, (300, 0.2), {"pairs_in": str(tmp_path)})] * 4, memory_per_node="1100MB"
    ) as group:
        first, *rest = sorted(spans(group))
        assert first[1] <= rest[0][0]
        assert most_at_once(rest) == 2


def test_an_actor_killed_while_it_starts_is_tried_again_with_fewer_at_once(cluster, head, tmp_path, capsys):
    specs = [ActorSpec(Loader, (50, 1, str(tmp_path / "died")), peak="200MB", options=head) for _ in range(3)]
    with raygnn.launch(specs) as group:
        *others, last = sorted(spans(group))
        assert (tmp_path / "died").exists()
        assert all(ended <= last[0] for _, ended in others)
    assert "was killed while it started" in capsys.readouterr().out


def test_two_launches_do_not_spend_the_same_headroom(cluster, head):
    """The node has 6GB in Ray, so only one of these peaks fits at a time."""
    specs = [ActorSpec(Loader, (10, 1), peak="4GB", steady="80MB", options=head)] * 2
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: raygnn.launch(specs, wait_timeout_s=120), range(2))
    with one, other:
        assert most_at_once(spans(one) + spans(other)) == 1


def test_what_cannot_fit_is_refused_before_or_once_it_is_measured(cluster, head):
    with pytest.raises(raygnn.InputError, match=r"Loader 0 does not fit.*needs 2.1GB and has 1.0GB"):
        raygnn.launch([ActorSpec(Loader, (1, 0), peak="2GB")], memory_per_node="1GB")
    with pytest.raises(raygnn.InputError, match=r"cannot start. One takes 4\d\dMB"):
        raygnn.launch([ActorSpec(Loader, (350, 0), options=head)] * 2, memory_per_node="500MB")


def test_errors_and_deadlines_name_the_actor(cluster):
    with pytest.raises(raygnn.RunError, match=r"(?s)Loader 0.*TypeError"):
        raygnn.launch([ActorSpec(Loader, ("much", 0))])
    with pytest.raises(raygnn.RunError, match=r"Waited 0.5 s for Loader 0 to return from never"):
        raygnn.launch([ActorSpec(Loader, (1, 0))], then="never", rendezvous_timeout_s=0.5)
    with pytest.raises(raygnn.InputError, match="Did you mean 'span'"):
        raygnn.launch([ActorSpec(Loader)], then="spam")
