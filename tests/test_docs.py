"""The manual's code blocks run, its links lead somewhere, and it lists every option."""

import os
import re
import shlex
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.commands import launch as stock
from lightning import Callback, Trainer
from lightning.pytorch.cli import LightningCLI
from torch.nn.parallel import DistributedDataParallel

from lightning_fp8.accelerate.settings import DEFAULTS, VARIABLE
from lightning_fp8.cli import main
from tests.support.loops import forget_accelerate
from tests.support.training import LanguageModel, batches

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(*languages):
    fence = re.compile(r"^ *```(\w+)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(textwrap.dedent(code), id=f"{page.stem}-{index}")
        for page in PAGES
        for index, (language, code) in enumerate(fence.findall(page.read_text()))
        if language in languages
    ]


class MyModule(LanguageModel):
    def train_dataloader(self):
        return batches(2)

    def on_train_epoch_end(self):
        self.trainer.should_stop = True

    def sample(self):
        return self.net(torch.tensor([[1]])).logits.argmax()


@pytest.fixture(autouse=True)
def _own_folder_and_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    forget_accelerate()
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ.clear()
    os.environ.update(environment)


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code):
    """The names are what a reader brings."""
    model, data = MyModule(), list(batches(2))
    names = {"model": model, "train_loader": batches(2), "batches": data, "batch": data[0]}
    names |= {"MyModule": MyModule, "device": "cpu", "state": model.state_dict()}
    names |= {"Trainer": Trainer, "Callback": Callback, "torch": torch, "__name__": "manual"}
    if "ddp_model" in code:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        names["ddp_model"] = DistributedDataParallel(model)
    exec(code, names)


@pytest.fixture
def launches(monkeypatch):
    """Stops where Accelerate would start the workers, which tests/loops does for real."""
    started = []
    monkeypatch.setattr(stock, "launch_command", started.append)
    Path("train.py").touch()
    return started


@pytest.mark.parametrize("text", blocks("yaml"))
def test_yaml(text, launches, monkeypatch):
    Path("config.yaml").write_text(text)
    if text.startswith("trainer:"):
        monkeypatch.setattr(sys, "argv", ["train.py"])
        cli = LightningCLI(MyModule, args=["fit", "--config=config.yaml"])
        assert cli.trainer.precision_plugin.report.converted
    else:
        main(["launch", "--config_file=config.yaml", "train.py"])
        assert launches
        assert "recipe" in os.environ[VARIABLE]


@pytest.mark.parametrize("text", [b for b in blocks("sh") if "lightning-fp8" in b.values[0]])
def test_commands(text, launches):
    Path("fp8.yaml").write_bytes((ROOT / "examples/fp8.yaml").read_bytes())
    for program, *words in (shlex.split(line, comments=True) for line in text.splitlines()):
        if program == "lightning-fp8":
            lacks_gpu = "cuda:1" in words and torch.cuda.device_count() < 2
            assert main(words) == (2 if lacks_gpu else 0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    assert not re.findall(r"```(?!python|yaml|sh\n)\w", page.read_text())  # which would not be run
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_key_is_listed():
    text = (ROOT / "docs/options.md").read_text() + (ROOT / "docs/recipes.md").read_text()
    assert [key for key in DEFAULTS if f"`{key}`" not in text] == []
