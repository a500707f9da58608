"""Models that are built on the meta device."""

import pytest
import torch
from lightning import LightningModule
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support.helpers import assert_equal, small_llama
from tests.support.ranks import on_ranks
from tests.support.sharding import Block, Stack, points, ranks_on, sharded_trainer, whole_state
from tests.support.training import LanguageModel, batches
from tests.trainer.test_plugin import whole_runs

NETS = {
    "llama": lambda: small_llama(tie_word_embeddings=True, pad_token_id=3),
    "gpt2": lambda: GPT2LMHeadModel(
        GPT2Config(
            vocab_size=96,
            n_positions=32,
            n_embd=64,
            n_layer=8,
            n_head=4,
            bos_token_id=0,
            eos_token_id=0,
        )
    ),
}


def initialise(rank, device, name):
    torch.manual_seed(0)  # alike on all ranks, which must not make their shards alike
    model, real = LanguageModel(lr=0.0), LanguageModel()
    real.net = NETS[name]()
    with torch.device("meta"):
        model.net = NETS[name]()
    sharded_trainer(ranks_on(device), device).fit(model, batches(1))
    state = whole_state(model)
    for key, expected in real.state_dict().items():
        found = state[key].cpu()
        assert found.mean().item() == pytest.approx(expected.mean().item(), abs=3e-3), key
        assert found.std().item() == pytest.approx(expected.std().item(), rel=0.1), key
        assert expected.std() == 0 or not torch.equal(*found.chunk(2))
    assert_equal(dict(model.named_buffers()), dict(real.named_buffers()))
    assert model.net.lm_head.weight is model.net.get_input_embeddings().weight
    assert model.losses[0] == pytest.approx(4.56, abs=0.2)  # the log of 96


@whole_runs
@pytest.mark.parametrize("name", NETS)
def test_hugging_face_models_start_as_if_built_with_real_weights(device, name):
    on_ranks(initialise, device, name, world_size=ranks_on(device))


class Watched(Stack):
    """Its initialiser reaches into every block, and notes how much is real at the time."""

    def reset_parameters(self):
        self.real.append(sum(p.numel() for p in self.parameters() if not p.is_meta))
        for depth, block in enumerate(self.blocks):
            block.down.weight.fill_(1.0).mul_(0.01 * (depth + 1))
        self.embed.weight.zero_()


def initialise_by_parts(rank):
    with torch.device("meta"):
        model = Watched()
    model.real, model.embed = [], nn.Linear(3, 16)
    pretrained = model.embed.weight.detach().fill_(0.5).clone()
    sharded_trainer().test(model, points(1), verbose=False)
    state, block_size = whole_state(model), sum(p.numel() for p in model.blocks[0].parameters())
    assert model.real == [block_size] * 3 + [17]
    for depth in range(3):
        assert_equal(state[f"blocks.{depth}.down.weight"], torch.full((16, 32), 0.01 * (depth + 1)))
    assert not torch.equal(state["blocks.0.up.weight"], state["blocks.1.up.weight"])
    assert_equal(state["embed.weight"], pretrained)


def test_one_block_is_whole_at_a_time_and_real_weights_are_kept():
    on_ranks(initialise_by_parts)


class Gated(Block):
    def __init__(self, width):
        super().__init__(width)
        self.gate = nn.Parameter(torch.ones(width))


class WithoutInitialiser(Stack):
    block_class = Gated


def on_meta(model_class) -> LightningModule:
    with sharded_trainer().init_module(empty_init=True):
        return model_class()


def load_into_meta(rank, folder):
    with pytest.raises(ValueError, match=r"'blocks.0.gate' is on the meta.*Give Gated a reset_"):
        sharded_trainer().fit(on_meta(WithoutInitialiser), points(1))
    unbroken = WithoutInitialiser()
    sharded_trainer(max_epochs=2).fit(unbroken, points(2, rank))
    for sharded in (False, True):
        fsdp, path = {"save_distributed_checkpoint": sharded}, folder / f"{sharded}.ckpt"
        trainer, resumed = sharded_trainer(fsdp=fsdp), on_meta(WithoutInitialiser)
        trainer.fit(WithoutInitialiser(), points(2, rank))
        trainer.save_checkpoint(path)
        sharded_trainer(max_epochs=2).fit(resumed, points(2, rank), ckpt_path=path)
        assert_equal(whole_state(resumed), whole_state(unbroken))


def test_a_tensor_needs_an_initialiser_or_a_checkpoint(tmp_path):
    on_ranks(load_into_meta, tmp_path)
