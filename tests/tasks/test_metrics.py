"""Metrics against scikit-learn's, on whole splits that arrive in pieces."""

import numpy as np
import pytest
from sklearn import metrics as sklearn

from raygnn import InputError
from raygnn.graph.format.manifest import Targets
from raygnn.spec.task import Task
from raygnn.tasks.classes import positive_class
from raygnn.tasks.metrics import Evaluator, MetricState, merged
from raygnn.tasks.objective import Objective


def evaluator(kind, classes, **task):
    return Evaluator.of(
        Task(**task), Targets(0, list(range(classes)), {}, kind), lambda path: lambda y, scores: scores[0]
    )


def in_pieces(**arrays):
    pieces = np.split(np.random.default_rng(0).permutation(len(arrays["y"])), [1, 30])
    return merged(
        [
            MetricState(len(rows), 2.0 * len(rows), ({"rows": rows} | {k: v[rows] for k, v in arrays.items()},))
            for rows in pieces
        ]
    )


def sklearn_areas(y, scores):
    """Return ROC AUC and average precision over the rows whose label is known."""
    y, scores = y[y >= 0], scores[y >= 0]
    return sklearn.roc_auc_score(y, scores), sklearn.average_precision_score(y, scores)


@pytest.mark.parametrize("seed", range(4))
def test_two_classes(seed):
    random = np.random.default_rng(seed)
    y = random.integers(2, size=80)
    scores = (random.integers(8, size=80) + y) / 9
    predicted = (scores > 0.5).astype(int)
    found = evaluator("class", 2).metrics(in_pieces(y=y, predicted=predicted, scores=np.stack([1 - scores, scores], 1)))
    macro = sklearn.f1_score(y, predicted, average="macro")
    own = sklearn.precision_recall_fscore_support(y, predicted, average="binary")[:3]
    assert list(found) == ["accuracy", "macro_f1", "roc_auc", "average_precision", "precision", "recall", "f1", "loss"]
    assert list(found.values()) == pytest.approx([np.mean(y == predicted), macro, *sklearn_areas(y, scores), *own, 2])
    swapped = in_pieces(y=1 - y, predicted=1 - predicted, scores=np.stack([scores, 1 - scores], 1))
    assert evaluator("class", 2, positive=0).metrics(swapped) == found


def test_macro_f1_leaves_out_a_class_that_is_neither_labelled_nor_predicted():
    random = np.random.default_rng(0)
    y, predicted = random.choice([0, 1, 3], 80), random.choice([0, 3, 4], 80)
    found = evaluator("class", 6).metrics(in_pieces(y=y, predicted=predicted))
    expected = [sklearn.accuracy_score(y, predicted), sklearn.f1_score(y, predicted, average="macro"), 2]
    assert list(found.values()) == pytest.approx(expected)


def test_several_labels_leave_out_what_is_not_known():
    random = np.random.default_rng(0)
    y, scores = random.integers(-1, 2, (80, 3)), random.random((80, 3))
    predicted = (scores > 0.5) & (y >= 0)
    f1 = [sklearn.f1_score(y == 1, predicted, average=each) for each in ("micro", "macro")]
    areas = np.mean([sklearn_areas(y[:, at], scores[:, at]) for at in range(3)], axis=0)
    found = evaluator("multilabel", 3).metrics(in_pieces(y=y, scores=scores))
    assert list(found.values()) == pytest.approx([*f1, *areas, 2])


def test_numbers_and_a_metric_of_ones_own_that_sees_the_rows_in_order():
    y = np.arange(80.0)[:, None]
    found = evaluator("number", 1, name="node_regression", metric="my:first").metrics(in_pieces(y=y, scores=y + 3))
    assert found == pytest.approx({"my:first": 3, "rmse": 3, "mae": 3, "r2": 1 - 9 / y.var(), "loss": 2})


def test_a_metric_that_a_split_does_not_define_is_left_out():
    metric_state = in_pieces(y=np.zeros(40, int), predicted=np.zeros(40, int), scores=np.full((40, 2), 0.5))
    chosen = evaluator("class", 2, metric="roc_auc")
    assert (list(chosen.metrics(metric_state)), chosen.metrics(MetricState())) == (["accuracy", "macro_f1", "loss"], {})
    assert chosen.beats({"loss": 1}, {"loss": 2})


@pytest.mark.parametrize(
    ("task", "lower_wins"), [({}, True), ({"metric": "r2"}, False), ({"metric": "a:b", "minimize": True}, True)]
)
def test_the_first_metric_picks_the_best_epoch(task, lower_wins):
    low, high = ({"rmse": value, "r2": value, "a:b": value, "loss": 0} for value in (1, 2))
    assert evaluator("number", 1, name="node_regression", **task).beats(low, high) == lower_wins


def test_an_unknown_metric_is_refused_with_the_choices():
    with pytest.raises(InputError, match=r"no metric 'roc_auc'. Choose from: accuracy, macro_f1, loss"):
        evaluator("class", 3, metric="roc_auc")


@pytest.mark.parametrize(
    ("classes", "shares", "given", "positive"),
    [
        (["fraud", "ok"], [0.1, 0.9], None, "fraud"),
        (["ham", "spam"], [0.6, 0.4], None, "spam"),
        (["a", "b"], [0.5, 0.5], None, "b"),
        ([0, 1], [0.1, 0.9], None, 1),
        ([-1, 1], [0.1, 0.9], None, 1),
        ([1, 2], [0.9, 0.1], None, 1),
        ([False, True], [0.1, 0.9], None, True),
        (["Yes", "no"], [0.9, 0.1], None, "Yes"),
        (["fraud", "ok"], [0.1, 0.9], "OK", "ok"),
        (["OK", "ok"], [0.1, 0.9], "ok", "ok"),
        (["no", "yes"], [0.9, 0.1], False, "no"),
        (["off", "on"], [0.1, 0.9], True, "on"),
        ([False, True], [0.9, 0.1], 0, False),
        (["07", "7"], [0.1, 0.9], 7, "7"),
    ],
)
def test_the_positive_class(classes, shares, given, positive):
    assert classes[positive_class(given, Targets(0, classes, {}, mean=shares))] == positive


@pytest.mark.parametrize(
    ("classes", "kind", "message"),
    [
        (["fraud", "ok"], "class", "there is no class 'a'. Choose from: fraud, ok"),
        (["a", "b", "c"], "class", "there are 3: a, b, c"),
        (["a", "b"], "multilabel", "several labels"),
    ],
)
def test_a_positive_class_that_cannot_be_is_refused(classes, kind, message):
    with pytest.raises(InputError, match=f"task.positive: .*{message}"):
        Evaluator.of(Task(positive="a"), Targets(0, classes, {}, kind), print)


def test_class_weights_find_a_class_that_yaml_reads_as_true():
    weights = Objective.of(Task(class_weights={True: 3}), Targets(0, ["no", "yes"], {}, mean=[0.5, 0.5])).class_weights
    assert weights == [0.5, 1.5]


@pytest.mark.parametrize(
    ("share", "task", "first"),
    [
        (0.3, {}, "accuracy"),
        (0.03, {}, "loss"),
        (0.03, {"balance": True}, "average_precision"),
        (0.97, {"balance": True}, "roc_auc"),
        (0.03, {"metric": "accuracy"}, "accuracy"),
    ],
)
def test_accuracy_does_not_pick_the_best_epoch_where_a_class_is_rare(share, task, first):
    assert Evaluator.of(Task(**task), Targets(0, [0, 1], {}, mean=[1 - share, share]), print).names[0] == first
