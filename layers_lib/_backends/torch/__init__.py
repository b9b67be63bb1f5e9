"""PyTorch. Its replicas are the processes of `DistributedDataParallel`."""
