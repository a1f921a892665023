"""A model whose start takes much more memory than its training."""

import time

import torch

from tests.support.models import Net


class Spiky(Net):
    """Takes `spike_mb` for a while as it is built, as when a checkpoint is converted."""

    def __init__(self, out_channels, spike_mb, spike_s):
        spike = torch.ones(spike_mb, 2**18)
        time.sleep(spike_s)
        del spike
        super().__init__(out_channels)
