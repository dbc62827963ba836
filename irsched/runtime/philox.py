"""Torch's generator of random numbers on a GPU, as kernels use it."""

from __future__ import annotations

import torch
from torch import Tensor

_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_LOW = 0xFFFFFFFF
_RESERVES_WHOLE_TURNS = torch.__version__ >= "2.16"  # older dropout drew more than it reserved


def philox_state(draws: int, device: torch.device, at_once: int = 1) -> Tensor:
    """The seed and the first counter for `draws` rounds of each thread, which it reserves.

    A thread takes `at_once` rounds at a time.
    """
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        # The generator shows its state to no one else then, so it draws a state for us.
        return torch.randint(2**62, (2,), device=device)
    generator = torch.cuda.default_generators[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    if _RESERVES_WHOLE_TURNS:
        draws += -draws % at_once
    generator.set_offset(offset + 4 * draws)
    signed = seed - (seed >> 63 << 64)
    return torch.tensor([signed, offset // 4], device="cpu").to(device, non_blocking=True)


def _halves(x: Tensor) -> list[Tensor]:
    return [x & _LOW, x >> 32 & _LOW]


def philox(seed: Tensor, counter: Tensor, stream: Tensor, word: Tensor) -> Tensor:
    """Philox 4x32-10 (Salmon et al., 2011) in ATen, to stand in for the Triton function."""
    keys, (a, b), (c, d) = _halves(seed), _halves(counter), _halves(stream)
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = (
            _halves(a * _MULTIPLIERS[0]),
            _halves(c * _MULTIPLIERS[1]),
        )
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [key + step & _LOW for key, step in zip(keys, _KEY_STEPS, strict=True)]
    bits = torch.where(word < 2, torch.where(word == 0, a, b), torch.where(word == 2, c, d))
    return bits.float() * 2.0**-32 + 2.0**-33
