"""Activation checkpointing in plain PyTorch. `apply.checkpoint_activations` is the way in."""
