"""What fp8 does to a model: the audit before a run, and the monitor during it."""
