"""The report, from top to bottom, and its exit code."""

import sys

import torch

from lightning_fp8.doctor import machine, runner, speed
from lightning_fp8.kernels import devices


def run(device: str | None = None) -> int:
    """Prints the report. Returns 1 if anything failed, 2 if there is no such device, or else 0.

    Args:
        device: "cpu", "cuda" or "cuda:N". By default the current GPU, or without one the CPU.
    """
    try:
        place = machine.find_device(device)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    with torch.cuda.device(place.index if place.type == "cuda" else -1):
        return _report(place)


def _report(device: torch.device) -> int:
    _section("Machine", machine.describe(device))
    _section("Recipes", machine.recipe_routes(device))
    print("\nKernels against their PyTorch twins")
    obstacle = machine.why_no_fp8(device)
    if obstacle:
        print(f"  There are no fp8 kernels to check here.\n  {obstacle}")
    # The fp16 kernels also run on GPUs that have no fp8.
    if devices.runs_triton(device) and not runner.check(device, with_fp8=not obstacle):
        print(
            "\nFAILED: do not train on the kernels marked above. Try the newest torch with the "
            "Triton that it installs, and if they still fail, report this output."
        )
        return 1
    if obstacle and device.type != "cpu":
        print("\nNo fp8 kernel was checked or timed.")
        return 0
    try:
        _section(*speed.time_linear(device))
    except torch.OutOfMemoryError:
        print("\nNot timed: the device is out of memory. Free some, or pass another --device.")
    except Exception as error:
        print(f"\nFAILED to run a linear layer: {runner.explain(error)}")
        return 1
    print("\nNo kernel was checked." if obstacle else "\nEvery kernel matches its twin.")
    return 0


def _section(title: str, rows: dict[str, str]) -> None:
    print(f"\n{title}", *(f"  {name:<15}{text}" for name, text in rows.items()), sep="\n")
