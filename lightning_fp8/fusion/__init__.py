"""Runs norms, activations and the fp8 layers around them as one, to move fewer bytes."""
