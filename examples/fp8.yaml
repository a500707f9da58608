# With no num_processes, the launcher starts one for each GPU.
mixed_precision: bf16
lightning_fp8:
  recipe: rowwise
  min_width: 0  # the example's layers are too narrow to gain speed
  activation_checkpointing: {granularity: selective}
  async_checkpoint: true
