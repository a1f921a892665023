import itertools
import random

import pytest

from raygnn.planning.elastic.reachability import nodes_to_leave


@pytest.mark.parametrize(
    ("broken", "trainers", "leaving"),
    [
        ([], "abc", ""),
        (["ab"], "ab", "b"),
        (["ba"], "abb", "a"),
        (["ab", "ac"], "abc", "a"),
        (["ab", "ac"], "aaabc", "bc"),
        (["ac", "ad", "bc", "bd"], "abcdd", "ab"),
        (["ba", "ca"], "bc", "a"),
    ],
)
def test_most_trainers_stay(broken, trainers, leaving):
    counts = {node: trainers.count(node) for node in trainers}
    assert sorted(nodes_to_leave(map(tuple, broken), counts, "abcd")) == list(leaving)


def test_no_broken_link_is_left_and_some_trainer_stays():
    draw = random.Random(0)
    for _ in range(200):
        trainers = {node: draw.randint(node == "a", 3) for node in "abcdef"}
        broken = draw.sample(list(itertools.permutations(trainers, 2)), draw.randint(1, 30))
        staying = trainers.keys() - nodes_to_leave(broken, trainers, "abcdef").keys()
        assert not any(staying.issuperset(link) for link in broken) and any(trainers[node] for node in staying)
