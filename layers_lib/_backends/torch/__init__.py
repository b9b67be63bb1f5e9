"""PyTorch. Its replicas are the processes of `DistributedDataParallel`."""

from layers_lib._backends.torch import files

files.store_optimizers_by_public_names()
