"""Every private name of PyTorch that the exporter uses, so that a new release breaks one file."""

from torch._ops import HigherOrderOperator
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["HigherOrderOperator", "TorchDispatchMode", "pytree"]
