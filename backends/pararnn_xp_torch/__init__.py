"""The `torch` backend: autograd, `torch.func` and `torch.compile`, over the kernels of `numpy` and `cupy`."""

from . import nn
from ._backend import TorchBackend
from .nn._dense import parallelize, unparallelize

__all__ = ["TorchBackend", "nn", "parallelize", "unparallelize"]
