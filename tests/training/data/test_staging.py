import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from raygnn.sampling.schedule.steps import Step
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support.graphs import make_store, untidy_graph
from tests.support.on_device import CPU, assert_same_batch
from tests.support.ranks import setup_for


class Conversions(TorchDispatchMode):
    """Notes the dtypes that each `Tensor.to` takes and gives."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.seen += [(args[0].dtype, result.dtype)] if operator is torch.ops.aten._to_copy.default else []
        return result


@pytest.mark.parametrize(("setting", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_a_batch_crosses_the_bus_as_one_copy_of_indices_and_one_of_16_bit_rows(tmp_path, setting, dtype):
    store, staging = make_store(tmp_path, untidy_graph(), 2, feature_dtype=setting), Staging(CPU)
    shard = store.sampler(setup_for(store).schedule).shard(Step("train", 0, 0), 0)
    loader, staging.crosses_bus = Loader(store.view([0]), 0, degrees=True), True
    with Conversions() as conversions:
        batch = loader.load(shard, 0, staging).batch
    assert conversions.seen == [(torch.uint8, torch.uint8), (dtype, dtype), (dtype, torch.float32)]
    assert_same_batch(batch, loader.load(shard, 0, Staging(CPU)).batch)
