"""The suite's only door to PyTorch's private names."""

import copy
import functools

import torch


def operator_database():
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    torch.backends.__allow_nonbracketed_mutation_flag = True  # the import freezes the flags, which other tests set
    return op_db


@functools.cache
def speed_up_peer():
    """Build `torch.onnx.export`'s tables of ops once. It builds them on each call, in most of a small export's time."""
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    build = functools.cache(ONNXRegistry.from_torchlib)

    def from_torchlib(opset_version=18):
        registry = copy.copy(build(opset_version))
        registry.functions = {target: list(functions) for target, functions in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(from_torchlib)
    utils._collect_all_valid_cia_ops_for_namespace = functools.cache(utils._collect_all_valid_cia_ops_for_namespace)
