"""Finding a node's GPUs, handing them to a job and watching their use."""
