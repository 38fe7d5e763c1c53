"""An ONNX file as a list of pieces, whose weights stay where they are until they are written."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import onnx
import onnx_ir as ir
import torch

from exporter.errors import ModelFileError
from exporter.files import protos, wire

Piece = bytes | ir.TensorProtocol

# Shape inference reads small constants, and does not look for them in a data file.
_MAX_INLINE_BYTES = 1024
# The format asks for multiples of the page size, so that a data file can be mapped into memory.
_ALIGNMENT = 4096
_BLOCK_BYTES = 64 << 20


class Encoding:
    """A model's graph, serialised once, and its weights, not yet."""

    def __init__(self, model: ir.Model) -> None:
        self._weights = {
            name: value.const_value
            for name, value in model.graph.initializers.items()
            if value.const_value is not None and _is_weight(value.const_value)
        }
        proto = ir.to_proto(_without_initializers(model, self._weights))
        self._graph = proto.graph.SerializeToString()
        proto.ClearField("graph")
        self._header = proto.SerializeToString()

    def as_one_file(self) -> list[Piece]:
        size = len(self._graph) + size_of(self._weights.values())
        offset = len(self._header) + len(wire.prefix(wire.GRAPH, size)) + len(self._graph)
        initializers: list[Piece] = []
        for name, tensor in self._weights.items():
            initializers += (pieces := _inline(name, tensor, offset))
            offset += size_of(pieces)
        return self._model(initializers)

    def as_data_file(self) -> list[Piece]:
        return [piece for tensor in self._weights.values() for piece in (tensor, _padding(tensor))]

    def beside_data_file(self, data_name: str) -> list[Piece]:
        initializers: list[Piece] = []
        offset = 0
        for name, tensor in self._weights.items():
            proto = _description(name, tensor)
            protos.set_external(proto, data_name, offset, tensor.nbytes)
            initializers += _field(wire.INITIALIZER, [proto.SerializeToString()])
            offset += size_of([tensor, _padding(tensor)])
        return self._model(initializers)

    def takes_data_file(self, external_data: bool | None) -> bool:
        """With None, only if one file cannot hold the model."""
        size = size_of(self.as_one_file())
        if size <= wire.MAX_MESSAGE_BYTES:
            return bool(external_data and self._weights)
        if external_data is False:
            raise ModelFileError(
                f"the model takes {size / 1e9:.1f} GB and one ONNX file holds 2 GB; "
                "save it to a path with external data allowed"
            )
        return True

    def _model(self, initializers: list[Piece]) -> list[Piece]:
        return [self._header, *_field(wire.GRAPH, [self._graph, *initializers])]


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def write(pieces: Iterable[Piece], file: IO[bytes]) -> None:
    for piece in pieces:
        for block in _blocks(piece):
            while block:
                written = file.write(block)  # an unbuffered file may take only a part
                block = block[len(block) if written is None else written :]


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, ir.ExternalTensor):
        return True
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > _MAX_INLINE_BYTES


def _without_initializers(model: ir.Model, names: Iterable[str]) -> ir.Model:
    graph, left_out = model.graph, set(names)
    shell = copy.copy(model)
    shell.graph = ir.GraphView(  # type: ignore[assignment]
        graph.inputs,
        graph.outputs,
        nodes=graph,
        initializers=[value for name, value in graph.initializers.items() if name not in left_out],
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        name=graph.name,
        metadata_props=graph.metadata_props,
    )
    return shell


def _description(name: str, tensor: ir.TensorProtocol) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())


def _inline(name: str, tensor: ir.TensorProtocol, offset: int) -> list[Piece]:
    """An initializer that starts at `offset`. A blank doc string aligns the data of a large one, for mapping."""
    proto, data_prefix = _description(name, tensor), wire.prefix(wire.RAW_DATA, tensor.nbytes)
    if tensor.nbytes >= wire.MAPPED_BYTES:
        proto.doc_string = ""
        *head, _ = _field(wire.INITIALIZER, [proto.SerializeToString() + data_prefix, tensor])
        proto.doc_string = " " * (-(offset + size_of(head)) % wire.MAPPED_ALIGNMENT)
    return _field(wire.INITIALIZER, [proto.SerializeToString() + data_prefix, tensor])


def _padding(tensor: ir.TensorProtocol) -> bytes:
    return bytes(-tensor.nbytes % _ALIGNMENT)


def _field(number: int, content: list[Piece]) -> list[Piece]:
    return [wire.prefix(number, size_of(content)), *content]


def _blocks(piece: Piece) -> Iterator[memoryview]:
    if isinstance(piece, bytes):
        yield memoryview(piece)
    elif piece.dtype.bitwidth < 8:
        yield memoryview(piece.tobytes())  # packs them
    else:
        array = piece.numpy()
        for block in contiguous_blocks(array.astype(array.dtype.newbyteorder("<"), copy=False)):
            yield block.reshape(-1).view(np.uint8).data


def contiguous_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The array in row-major order. A transposed or expanded one is copied a bounded block at a time."""
    if array.nbytes <= _BLOCK_BYTES:
        yield _contiguous(array)
    elif len(array) == 1:
        yield from contiguous_blocks(array[0])
    else:
        rows = max(1, _BLOCK_BYTES // array[0].nbytes)
        for start in range(0, len(array), rows):
            yield from contiguous_blocks(array[start : start + rows])


def _contiguous(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous:
        return array
    torch_can_view = array.flags.writeable and array.itemsize <= 8 and min(array.strides) >= 0
    if not torch_can_view:
        return np.ascontiguousarray(array)
    # PyTorch transposes several times faster than NumPy.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).contiguous().numpy()
