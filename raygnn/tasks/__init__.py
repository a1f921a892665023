"""What a job predicts: each task's labels, loss, metrics, baseline and output columns.

`base.py` has the interface, and each task has one file that implements it. `registry.py` finds a task by its name in
`raygnn.spec.task.TASKS`. Only `heads.py` imports torch when it is loaded.
"""
