"""Every private name of PyTorch that the exporter uses, so that a new release breaks one file."""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
