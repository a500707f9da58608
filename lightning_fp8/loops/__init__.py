"""fp8 in a loop that the user writes, as under Fabric and Accelerate."""
