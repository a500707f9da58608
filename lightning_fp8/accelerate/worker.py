"""Runs a script or a module with `Fp8Accelerator` in the place of `Accelerator`."""

import runpy
import sys
import warnings
from pathlib import Path

import accelerate

from lightning_fp8.accelerate import endings
from lightning_fp8.accelerate.accelerator import Fp8Accelerator


def main() -> None:
    kind, target, *arguments = sys.argv[1:]
    sys.argv = [target, *arguments]
    for home in (accelerate, accelerate.accelerator):
        vars(home)["Accelerator"] = Fp8Accelerator
    try:
        if kind == "module":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(target).resolve().parent)
            runpy.run_path(str(Path(target).absolute()), run_name="__main__")
    finally:  # at the interpreter's exit a failed save could only be printed
        endings.wait_for_all()
    if not Fp8Accelerator.has_been_used:
        warnings.warn(f"{target} made no Accelerator, so nothing in it ran in fp8.", stacklevel=1)


if __name__ == "__main__":
    main()
