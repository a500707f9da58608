"""fp8 layers and model conversion, in plain PyTorch."""
