"""The package as users get it: installed outside the checkout, and running the demo."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.helpers import small_llama

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet", "--no-cache"]
WORDS = [f"wört{index}" for index in range(90)]


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture
def repository(tmp_path):
    """A git repository with the working tree's package, whether or not that is committed."""
    folder = tmp_path / "repository"
    shutil.copytree(ROOT / "lightning_fp8", folder / "lightning_fp8")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "--quiet"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *step)
    return folder


@pytest.fixture
def demo(tmp_path):
    """The demo's command for a small local model, and a text as Windows saves it."""
    vocabulary = models.WordLevel({word: index for index, word in enumerate(WORDS)})
    tokenizer = Tokenizer(vocabulary)  # it has no unknown token, so a stray byte fails
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    small_llama().save_pretrained(tmp_path / "model")
    (tmp_path / "my text.txt").write_bytes("\r\n".join(WORDS * 8).encode("utf-8-sig"))
    script = shutil.copy(ROOT / "examples" / "finetune.py", tmp_path)
    return [sys.executable, script, "my text.txt", "--model=model", "--length=16", "--steps=8"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_trains_outside_the_checkout(source, repository, demo, tmp_path):
    here = ["--python", sys.executable, "--no-build-isolation"]
    requirement, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if source == "wheel":
        run(*UV, "build", "--wheel", *here, repository)
        (requirement,) = repository.glob("dist/*.whl")
    run(*UV, "pip", "install", *here, "--no-deps", "--target", site, requirement)
    assert (site / "lightning_fp8" / "py.typed").exists()

    env = {**os.environ, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    where = "import importlib.util as util; print(util.find_spec('lightning_fp8').origin)"
    assert run(sys.executable, "-c", where, cwd=tmp_path, env=env).startswith(str(site))
    output = run(*demo, "--learning-rate=3e-3", "--save=out.ckpt", cwd=tmp_path, env=env)
    before, after = map(float, re.search(r"Held-out loss: (\S+) -> (\S+)", output).groups())
    assert after < before - 0.2
    assert torch.load(tmp_path / "out.ckpt")["global_step"] == 8
