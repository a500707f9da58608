"""Asynchronous checkpoints in plain PyTorch. `checkpointer.Checkpointer` is the way in."""
