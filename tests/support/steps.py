"""A build's `Steps` for tests that call a source or one stage of the build directly."""

import tempfile
from dataclasses import replace
from pathlib import Path

from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.dataflow.steps import Steps
from raygnn.storage.folders import LocalFolder


class PicklingRunner(ThreadRunner):
    """Sends each task and its result through pickle, as a cluster does, and runs the tasks last to first."""

    def run(self, step, tasks):
        from ray import cloudpickle

        def copied(value):
            return cloudpickle.loads(cloudpickle.dumps(value))

        sent = [each if each.needs.driver else replace(each, call=copied(each.call)) for each in reversed(tasks)]
        yield from map(copied, reversed(list(super().run(step, sent))))


def new_steps(folder, runner=None):
    work, scratch = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(2))
    return Steps(runner or ThreadRunner(), LocalFolder(work), scratch, print)
