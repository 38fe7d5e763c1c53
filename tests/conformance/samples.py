"""PyTorch's own operator samples (OpInfo), as modules and their inputs."""

import functools
import random
import re

import torch
from torch.utils import _pytree as pytree

from tests.conformance.torch_internals import operator_database

# These have no single right answer (random, uninitialized, or unique only up to sign or order), or are not dense.
NOT_COMPARABLE = re.compile(
    r"rand|empty|resize|dropout|rrelu|bernoulli|multinomial|^normal|uniform|cauchy|^exponential|geometric|log_normal"
    r"|fractional_max|svd|eig|qr|pca|sparse|jiterator|multi_head_attention_forward|broadcast_shapes"
)


@functools.cache
def operators():
    return {info.full_name: info for info in operator_database() if not NOT_COMPARABLE.search(info.full_name)}


def supports(name, dtype):
    return operators()[name].supports_dtype(dtype, "cpu")


class Call(torch.nn.Module):
    """One sample. Its tensors are the module's inputs, and its other arguments are fixed."""

    def __init__(self, function, sample):
        super().__init__()
        leaves, tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

        def call(tensors):
            rest = iter(tensors)
            args, kwargs = pytree.tree_unflatten([next(rest) if torch.is_tensor(x) else x for x in leaves], tree)
            return function(*args, **kwargs)

        self.call = call
        self.eval()

    def forward(self, *tensors):
        return self.call(tensors)


class Gradient(torch.nn.Module):
    """The gradients of a weighted sum of a sample's results. No two elements have the same weight."""

    def __init__(self, call):
        super().__init__()
        self.call = call
        self.eval()

    @torch.enable_grad()
    def forward(self, *tensors):
        tensors = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        results = [one for one in pytree.tree_leaves(self.call(*tensors)) if getattr(one, "requires_grad", False)]
        results = [torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in results]
        loss = sum((one.flatten() * torch.arange(one.numel()).cos()).sum() for one in results)
        gradients = torch.autograd.grad(loss, [one for one in tensors if one.requires_grad], allow_unused=True)
        return [one.to_dense() for one in gradients if one is not None]


def draw(name, dtype, count, seed):
    """Up to `count` samples of an operator, each as its number, its module and its inputs."""
    info = operators()[name]
    if not supports(name, dtype):
        return
    torch.manual_seed(seed)
    samples = list(enumerate(info.sample_inputs("cpu", dtype)))
    for number, sample in random.Random(seed).sample(samples, min(count, len(samples))):
        tensors = [x for x in pytree.tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(x)]
        if all(tensor.layout == torch.strided for tensor in tensors) and not sample.kwargs.get("dropout_p"):
            yield number, Call(info.op, sample), copies(tensors)


def copies(tensors):
    return tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)


def with_other_sizes(shapes, module, inputs):
    """Inputs that eager takes, with every axis shorter that is dynamic in these shapes of a file.

    They are corners of the given ones, so that sorted inputs stay sorted and positive definite ones stay so.
    """
    for cut in (1, 2):
        corners = [
            tensor[tuple(slice(_shorter(size, dim, cut)) for size, dim in zip(tensor.shape, shape.dim, strict=False))]
            for tensor, shape in zip(inputs, shapes, strict=True)
        ]
        if all(corner.shape == tensor.shape for corner, tensor in zip(corners, inputs, strict=True)):
            return
        try:
            module(*copies(corners))
        except Exception:
            continue
        yield copies(corners)


def _shorter(size, dim, cut):
    return size - cut if dim.dim_param and size - cut >= 2 else size
