import pytest
import torch

from raygnn.device_ops.selection import DeviceOps
from raygnn.device_ops.with_torch import TorchOps

IDS, KEY = torch.arange(6), 2**50


class Counted(TorchOps):
    """Stands for the kernels. They go wrong in the way `fault` says, for one width only."""

    def __init__(self, fault=None):
        self.calls, self.fault = 0, fault

    def relu_dropout_(self, x, *rest):
        self.calls += 1
        return self.fault(x) if self.fault and x.shape[1] == 5 else super().relu_dropout_(x, *rest)


def run(ops, width):
    x = torch.arange(6.0 * width).view(6, width)
    assert torch.equal(
        ops.call(TorchOps.relu_dropout_, x.clone(), IDS, 0.5, KEY), TorchOps().relu_dropout_(x, IDS, 0.5, KEY)
    )


def test_a_kernel_is_compared_once_for_each_variant():
    ops, compared = DeviceOps(kernels := Counted()), []

    def relu_dropout_(plain, x, *rest):
        compared.append(x.shape[1])
        return plain.relu_dropout_(x, *rest)

    for width, key in ((4, KEY), (4, KEY + 1), (5, KEY), (4, KEY + 2)):
        ops.call(relu_dropout_, torch.ones(6, width), IDS, 0.5, key)
    assert (kernels.calls, compared) == (4, [4, 5])


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (torch.Tensor.zero_, "another result"),
        (lambda x: x.fill_(torch.nan), "another result"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_kernel_is_given_up_before_its_result_is_used(caplog, fault, said):
    ops = DeviceOps(kernels := Counted(fault))
    for width in (4, 5, 5, 4):
        run(ops, width)
    assert kernels.calls == 2 and said in ops.why_torch
    assert [said in each.message for each in caplog.records] == [True]
