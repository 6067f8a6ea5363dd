"""MLflow, TensorBoard and wandb behind one interface. The driver imports none of them."""
