"""`lightning-fp8 doctor`: what this machine runs, whether its kernels are right, and how fast."""

from lightning_fp8.doctor.command import run

__all__ = ["run"]
