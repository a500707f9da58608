"""Asynchronous checkpoints in plain PyTorch. `Checkpointer` saves, `load_verified` loads."""
