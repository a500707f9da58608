import pytest
import torch

from lightning_fp8.kernels import ops
from lightning_fp8.kernels.layout import SLOT_AMAX, SLOT_SEEN


@pytest.mark.parametrize(("length", "margin"), [(1, 0), (3, 1), (1024, 2)])
def test_amax_is_the_largest_of_the_last_usable_steps(device, length, margin):
    slots, history = torch.zeros(4, 4, device=device), torch.zeros(4, length, device=device)
    steps = torch.rand(9, 4) + 0.1
    steps[2, 1], steps[3, 2], steps[4, 3], steps[0, 3] = torch.inf, torch.nan, 0, 0
    for done, seen in enumerate(steps, 1):
        slots[:, SLOT_SEEN] = seen
        ops.advance_history(slots, history, margin, False)
        usable = [[v for v in column if 0 < v < torch.inf] for column in steps[:done].T.tolist()]
        expected = [max(values[-length:], default=0) * 2**margin for values in usable]
        assert slots[:, SLOT_AMAX].tolist() == expected
        assert not slots[:, SLOT_SEEN].any()


def test_margin_does_not_overflow(device):
    slots = torch.zeros(1, 4, device=device)
    slots[0, SLOT_SEEN] = 3e38
    ops.advance_history(slots, torch.zeros(1, 2, device=device), 4, False)
    assert slots[0, SLOT_AMAX] == torch.finfo(torch.float32).max
