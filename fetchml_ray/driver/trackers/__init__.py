"""Jobs' runs in MLflow, TensorBoard and wandb."""
