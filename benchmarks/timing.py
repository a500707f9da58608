"""Times several contenders side by side."""

from collections.abc import Callable

from lightning_fp8.doctor.timing import milliseconds, now

__all__ = ["device_milliseconds", "milliseconds", "now", "rounded"]


def device_milliseconds(call: Callable[[], object], device: str) -> float:
    """The median time of a call with no Python in it: on a GPU, replayed from a CUDA graph."""
    if device != "cuda":
        return milliseconds({"": call}, device)[""]
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(call, rep=2, return_mode="median")


def rounded(figures: object) -> object:
    if isinstance(figures, dict):
        return {name: float(f"{value:.4g}") for name, value in figures.items()}
    return figures
