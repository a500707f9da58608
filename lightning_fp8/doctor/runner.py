"""Runs the checks so that one's failure cannot hide the others."""

import subprocess
import sys
import textwrap

import torch

from lightning_fp8.doctor.inputs import Check, Inputs

_RESUME = (
    "import sys, torch; from lightning_fp8.doctor.runner import run_checks; "
    "run_checks(torch.device(sys.argv[1]), sys.argv[2:])"
)


def all_checks(with_fp8: bool = True) -> dict[str, Check]:
    # Not at the top, as these import Triton.
    from lightning_fp8.doctor import fp16_checks, fused_checks, linear_checks

    return (linear_checks.CHECKS | fused_checks.CHECKS if with_fp8 else {}) | fp16_checks.CHECKS


def check(device: torch.device, with_fp8: bool) -> bool:
    """Prints a line for each kernel, and tells whether all passed."""
    try:
        names = list(all_checks(with_fp8))
    except Exception as error:
        print(f"  FAILED to import the kernels: {explain(error)}")
        return False
    return run_checks(device, names)


def run_checks(device: torch.device, names: list[str]) -> bool:
    checks, passed = all_checks(), True
    for done, name in enumerate(names, 1):
        # The name comes first, so that it shows even if the kernel hangs or kills the process.
        print(f"  {name:<38}", end="", flush=True)
        cases = []
        try:
            for case in checks[name](Inputs(device)):
                cases.append(case)
            print(f"ok, {len(cases)} cases", flush=True)
        except Exception as error:
            passed = False
            print("FAILED", *cases[-1:], sep=" on ")
            print(textwrap.indent(explain(error), " " * 6), flush=True)
            if names[done:] and _is_lost(device):
                subprocess.run([sys.executable, "-P", "-c", _RESUME, str(device), *names[done:]])
                break
    return passed


def explain(error: Exception) -> str:
    return str(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"


def _is_lost(device: torch.device) -> bool:
    """After a bad memory access, CUDA refuses all further work from that process."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return True
    return False
