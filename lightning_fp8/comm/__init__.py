"""Distributed logic, in plain PyTorch."""
