"""The GPU report works before it meets a GPU."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

from benchmarks import convergence, gpu_report
from benchmarks.cpu_bf16 import bf16_through_fp32
from benchmarks.isolation import run_isolated


def test_the_tiny_report_fills_every_section(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--tiny", "--commit=abc"]
    subprocess.run([*command, "--output", tmp_path], cwd=gpu_report.ROOT, check=True)
    report = json.loads((tmp_path / "cpu.json").read_text())
    assert report["commit"] == "abc"
    assert report["versions"]["torchao"]
    assert "passed" in report["tests"]["summary"]
    for section in gpu_report.sections(tiny=True):
        assert report[section]
        assert all(max(figures.values()) > 0 for figures in report[section].values())
    assert set(report["linear"]["48 x 32 x 64"]) > set(gpu_report.EAGER)


def test_the_convergence_benchmark_trains_every_contender(tmp_path):
    convergence.main(["tiny", "--seeds=0", f"--output={tmp_path}"])
    results = json.loads((tmp_path / "convergence-tiny.json").read_text())
    losses = [results[name]["0"]["held_out"] for name in convergence.CONTENDERS]
    assert losses[0] not in losses[1:]
    assert losses == pytest.approx([losses[0]] * len(losses), rel=0.01)


def test_bf16_through_fp32_gives_the_values_of_bf16():
    # Small integers add up exactly in fp32, so only the result's rounding is left.
    a, b = torch.randint(-99, 99, (2, 48, 48)).bfloat16()
    with bf16_through_fp32("cpu"):
        product = a @ b
    torch.testing.assert_close(product, a @ b, rtol=0, atol=0)


def failing_benchmark(how):
    yield "first", 1
    {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "hangs": lambda: time.sleep(600)}[how]()


@pytest.mark.parametrize(
    ("how", "seconds", "cause"),
    [
        ("raises", 120, "ZeroDivisionError"),
        ("dies", 120, "exit code 3"),
        ("hangs", 1, "out of time"),
    ],
)
def test_a_failure_keeps_the_earlier_figures(how, seconds, cause):
    figures = dict(run_isolated(f"{__name__}.failing_benchmark", (how,), seconds))
    assert cause in figures.pop("error")
    assert figures == {"first": 1} or how == "hangs"
