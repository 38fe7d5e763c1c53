"""The types of overrides, and of the functions that they stand in for."""

from collections.abc import Callable, Sequence

from torch import Tensor

Function = Callable[..., object]
ToTensor = Callable[..., Tensor]
ToTensors = Callable[..., Sequence[Tensor]]
Overrides = dict[object, Function]
