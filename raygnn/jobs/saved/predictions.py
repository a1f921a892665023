"""`Predictions`, as `Run.predictions` and `raygnn.predict` return them."""

from typing import TYPE_CHECKING

from raygnn.runs.predictions.reader import PredictionFiles

if TYPE_CHECKING:
    import ray.data


class Predictions(PredictionFiles):
    """A folder of predictions in Parquet. Nothing is read until it is asked for, as by `to_pandas`."""

    def to_ray(self) -> "ray.data.Dataset":
        """Return the predictions as a Ray Dataset. Like any call of Ray Data, this connects to Ray if need be.

        This process copies them to Ray's object store a few megabytes at a time. So the cluster's other nodes need
        neither this disk nor the bucket's credentials.
        """
        from raygnn.runtime.ray.datasets import dataset_of

        return dataset_of(self._row_groups())
