"""What fusion saves in a Llama-3-8B block, as exact counts."""

import pytest
import torch

from benchmarks.block_counts import Traffic, block_step, kilobytes_a_token, meta_block
from lightning_fp8 import checkpoint_activations
from lightning_fp8.kernels import ops, tiles
from lightning_fp8.kernels.routing import as_operators
from tests.support.counting import count_traffic
from tests.support.families import loss_and_grads, small_model
from tests.support.helpers import assert_equal, fp8_copy


@pytest.mark.parametrize(("mixed", "saved_share"), [(False, 0.55), (True, 0.5)])
def test_bytes_moved_and_saved(mixed, saved_share):
    ours, stock, torchao = (kilobytes_a_token(name, mixed) for name in ("ours", "bf16", "torchao"))
    assert ours["moved"] <= min(stock["moved"] / 2, torchao["moved"] / 8)
    assert ours["saved"] <= saved_share * stock["saved"]


@pytest.mark.routes("interpreted")
def test_the_kernels_move_what_is_counted_for_them(monkeypatch):
    # Partial maxima and sums stay in the cache, and are all that the count leaves out.
    monkeypatch.setattr(tiles, "AMAX_PROGRAMS", 2)
    monkeypatch.setattr(tiles, "NORM_BACKWARD_WARPS", 2)
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 2}
    forward = block_step(meta_block("ours", True, sizes), (1, 512))
    with as_operators(), Traffic() as counted:
        forward()()
    monkeypatch.setattr("tests.support.counting.FREE", "empty|view|attention")
    with count_traffic(monkeypatch) as traffic:
        forward()()
    assert traffic.bytes == pytest.approx(counted.bytes, rel=0.01)
    assert (traffic.products, traffic.launches) == (21, 54)


def test_a_recomputation_leaves_out_each_blocks_last_product(monkeypatch):
    model, tokens, calls = fp8_copy(small_model("llama")), torch.randint(96, (2, 8)), []
    expected, matmul = loss_and_grads(model, tokens), ops.matmul
    monkeypatch.setattr(ops, "matmul", lambda *args: calls.append(1) or matmul(*args))
    checkpoint_activations(model)
    assert_equal(loss_and_grads(model, tokens), expected)
    assert len(calls) == 2 * (21 + 6)
