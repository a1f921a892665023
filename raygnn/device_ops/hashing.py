"""The sampler's random numbers in torch operations. They equal `graph.compiled.mix` to the last bit, on any device."""

from torch import Tensor

from raygnn.graph.compiled import GOLDEN, MIX_LAST_SHIFT, MIX_ROUNDS

LANES, LANE_BITS = 4, 16
"""For dropout, one 64-bit random number decides four columns."""


def mix(key: Tensor | int, counter: Tensor) -> Tensor:
    """Return the `counter`-th random number of the stream `key`, in int64, since torch has no arithmetic for uint64."""
    bits = key + (counter + 1) * _signed(GOLDEN)
    for shift, multiplier in MIX_ROUNDS:
        bits = (bits ^ high_bits(bits, 64 - shift)) * _signed(multiplier)
    return bits ^ high_bits(bits, 64 - MIX_LAST_SHIFT)


def high_bits(bits: Tensor, count: int) -> Tensor:
    """Return the highest `count` bits of each number, as an unsigned shift would."""
    return (bits >> (64 - count)) & ((1 << count) - 1)


def dropout_threshold(p: float) -> int:
    """Return the int16 below which a uniform 16-bit random number falls with probability `p`."""
    return min(round(p * 2**LANE_BITS), 2**LANE_BITS - 1) - 2 ** (LANE_BITS - 1)


def _signed(constant: int) -> int:
    return constant - 2**64 if constant >= 2**63 else constant
