"""Runs the tests on CUDA and then the benchmarks, and writes results/<gpu>.json as it goes.

It needs no network, installs nothing and ends within nine minutes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from datetime import date
from importlib.metadata import distributions
from pathlib import Path

import torch

from benchmarks.fp16_gradients import BUCKETS
from benchmarks.isolation import preload, run_isolated
from benchmarks.timing import rounded

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS, SECTION_SECONDS = 520, 150
PACKAGES = ("torch", "triton", "lightning", "transformers", "torchao")

RECIPES = ["tensorwise", "delayed", "rowwise", "blockwise"]
EAGER = ["bf16", *RECIPES, "torchao tensorwise", "torchao rowwise"]
STRATEGIES = ["tensorwise, fp8_fsdp", "tensorwise, ddp_fp16"]
COMPILED = [f"{name}, compiled" for name in ("bf16", "tensorwise", "torchao tensorwise")]
# Tokens, input features and output features.
LARGE = (16384, 4096, 14336)
SHAPES = [LARGE, (16384, 4096, 4096), (6001, 5120, 13824), (1024, 1024, 1024)]
BREAK_EVEN_SHAPES = [
    *((tokens, width, width) for tokens in (4096, 16384) for width in (1024, 2048, 3072, 8192)),
    (4096, 4096, 4096),
    (16384, 4096, 1024),
    (65536, 1024, 1024),
]
# Four blocks and a small vocabulary: in the whole model, too, blocks take nearly all the time.
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": 1024,
}
# Models that nothing was tuned on, with their batches.
UNTUNED = {
    "GPT-2": ({"model_type": "gpt2"}, (16, 1024)),
    "1B Llama": (
        LLAMA_3_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
        (4, 2048),
    ),
    "ViT": ({"model_type": "vit"}, (128, 224)),
}
STATE_10_GB = 500, 20_000_000  # tensors, and bytes in each
TINY_LLAMA = {
    **dict.fromkeys(LLAMA_3_8B, 1),
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 8,
}


def sections(tiny: bool) -> dict[str, tuple]:
    """Each benchmark's function and arguments, the most valuable first."""
    large, shapes, break_even = LARGE, SHAPES, BREAK_EVEN_SHAPES
    llama, state, buckets = (LLAMA_3_8B, (4, 4096)), STATE_10_GB, BUCKETS
    untuned, variants = UNTUNED, ["tensorwise, fuse=False", *STRATEGIES, "bf16, Liger"]
    if tiny:
        small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
        untuned = {
            name: (
                sizes
                | small
                | {
                    "vocab_size": 8,
                    "image_size": 16,
                    "intermediate_size": 32,
                    "num_key_value_heads": 1,
                },
                (2, 16),
            )
            for name, (sizes, _) in UNTUNED.items()
        }
        variants.pop()  # Liger needs a GPU
        large, llama = (48, 32, 64), (TINY_LLAMA, (2, 8))
        shapes = break_even = [large]
        state, buckets = (2, 1000), {"tiny": (2, 64)}
    linear, trainer = "benchmarks.linear.linear_times", "benchmarks.trainer_step.trainer_times"
    compiled_linears = [*COMPILED[1:], "torchao rowwise, compiled"]
    return {
        "products": ("benchmarks.kernels.product_rates", large),
        "kernels": ("benchmarks.kernels.bandwidths", large[::2]),
        "linear": (linear, shapes, EAGER + compiled_linears),
        "trainer, bf16-mixed": (trainer, *llama, "bf16-mixed", EAGER + variants),
        "recompute": ("benchmarks.recompute.recompute_costs", *llama),
        "checkpoint": ("benchmarks.checkpoints.save_cost", "ours", state, 2),
        "trainer, bf16-mixed, compiled": (trainer, *llama, "bf16-mixed", COMPILED),
        "fp16": ("benchmarks.fp16_gradients.one_process_times", buckets),
        "overheads": ("benchmarks.overheads.overheads", *llama),
        "break-even": (linear, break_even, ["bf16", "tensorwise"]),
        **{name: (trainer, *model, "bf16-mixed", EAGER[:2]) for name, model in untuned.items()},
        "trainer, bf16-true": (trainer, *llama, "bf16-true", EAGER),
    }


def run_tests(tiny: bool):
    workers = min(12, len(os.sched_getaffinity(0)))
    chosen = ["tests/kernels/test_history_kernel.py"] if tiny else ["--route=cuda", f"-n{workers}"]
    # These have no CUDA tests, and need packages that a GPU machine may lack.
    chosen += ["--ignore=tests/test_notebooks.py", "--ignore=tests/checkpoint/test_remote.py"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *chosen]
    run = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    print(run.stdout, flush=True)
    yield "error" if run.returncode else "summary", run.stdout.splitlines()[-1]


def describe(gpu: str, commit: str | None) -> dict:
    git = ["git", "describe", "--always", "--dirty"]
    installed = {found.name: found.version for found in reversed(list(distributions()))}
    return {
        "gpu": gpu,
        "date": date.today().isoformat(),
        "commit": commit or subprocess.check_output(git, cwd=ROOT, text=True).strip(),
        "versions": {"cuda": torch.version.cuda} | {name: installed.get(name) for name in PACKAGES},
    }


def main() -> int:
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse on a CPU, at tiny sizes")
    parser.add_argument("--only", nargs="+", choices=["tests", *sections(False)])
    parser.add_argument("--commit", help="what to record, if this tree is not a git checkout")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks" / "results")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("there is no CUDA GPU here. Pass --tiny to rehearse on the CPU.")

    device, gpu = ("cpu", "cpu") if args.tiny else ("cuda", torch.cuda.get_device_name())
    report = describe(gpu, args.commit)
    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / (re.sub(r"\W+", "-", gpu.lower()) + ".json")
    jobs = {"tests": ("benchmarks.gpu_report.run_tests", (args.tiny,))}
    for section, (function, *options) in sections(args.tiny).items():
        jobs[section] = function, (device, *options)
    preload(["benchmarks.kernels", "benchmarks.linear"])
    chosen = args.only or list(jobs)
    for section in chosen:
        report[section], start = {}, time.monotonic()
        for name, figures in run_isolated(*jobs[section], min(SECTION_SECONDS, deadline - start)):
            report[section][name] = rounded(figures)
            path.write_text(json.dumps(report, indent=1) + "\n")
            print(f"{section} | {name} | {report[section][name]}", flush=True)
        print(f"{section} took {time.monotonic() - start:.0f} s", flush=True)
    print(f"Wrote {path}")
    return int(any("error" in report[section] for section in chosen))


if __name__ == "__main__":
    sys.exit(main())
