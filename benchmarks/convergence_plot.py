"""Draws the convergence results, and prints their table."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.convergence import RESULTS, TASKS


def gaps(results, contender, key):
    """In percent, against the bf16 run of the same seed."""
    runs, baseline = results[contender].items(), results["bf16"]
    return [100 * (run[key] / baseline[seed][key] - 1) for seed, run in runs]


def draw(task, results, curves, finals):
    for row, (contender, runs) in enumerate(results.items()):
        curve = np.mean([np.array(run["curve"].split(), float) for run in runs.values()], 0)
        if task != "finetune":
            curves.plot(np.linspace(0, TASKS[task].steps, len(curve) + 1)[1:], curve, linewidth=1)
        for key, marker in (("held_out", "o"), ("held_out_in_bf16", "x")):
            losses = [run[key] for run in runs.values()]
            finals.plot(losses, [contender] * len(runs), f"C{row}{marker}", fillstyle="none")
    baseline = [run["held_out"] for run in results["bf16"].values()]
    finals.axvspan(min(baseline), max(baseline), color="0.92", zorder=0)
    finals.set(title=task, xlabel="Held-out loss: as trained (o), evaluated in bf16 (x)")
    finals.invert_yaxis()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["pretrain", "finetune"])
    parser.add_argument("--output", type=Path, default=Path("docs/convergence.png"))
    args = parser.parse_args()
    rows = 1 + len(args.tasks)
    figure, (curves, *finals) = plt.subplots(rows, figsize=(8, 2.8 * rows), layout="constrained")
    for task, axes in zip(args.tasks, finals, strict=True):
        results = json.loads((RESULTS / f"convergence-{task}.json").read_text())
        draw(task, results, curves, axes)
        for contender, runs in results.items():
            mean = statistics.fmean(run["held_out"] for run in runs.values())
            both = (gaps(results, contender, key) for key in ("held_out", "held_out_in_bf16"))
            print(task, contender, f"{mean:.4f}", *(np.round(each, 2) for each in both), sep=" | ")
    curves.set(title=args.tasks[0], xlabel="Step", ylabel="Mean training loss")
    curves.legend(json.loads((RESULTS / f"convergence-{args.tasks[0]}.json").read_text()), ncols=2)
    figure.savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
