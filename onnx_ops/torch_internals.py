"""The op library's only door to PyTorch's private names."""

import torch
from torch._ops import OpOverload, OpOverloadPacket

__all__ = ["OpOverload", "OpOverloadPacket", "schema_of"]


def schema_of(target: OpOverload) -> torch.FunctionSchema:
    return target._schema
