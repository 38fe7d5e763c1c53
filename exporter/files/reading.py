"""Reading an ONNX file from anyone: checked first, and with its weights mapped instead of loaded."""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from exporter.errors import InvalidInputError, ModelFileError
from exporter.files import limits, protos, wire
from exporter.files.limits import Defect
from exporter.files.wire import MAPPED_ALIGNMENT, MAPPED_BYTES

_MIN_MAPPED_BYTES = 4096
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a .pt, .pt2 or .npz file",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"\x80\x02": "a pickle",
    b"\x80\x04": "a pickle",
    b"GGUF": "a GGUF file",
    b"<": "an HTML or XML page",
    b"{": "a JSON file",
}


class ModelFile(os.PathLike[str]):
    """The path of a model that was just saved. Read from here, it has the source text that the file leaves out."""

    def __init__(self, path: Path, model: ir.Model) -> None:
        from exporter.files.source_metadata import SourceText  # it imports torch, which reading does not need

        self._path, self.source_text = path, SourceText.of(model)

    def __fspath__(self) -> str:
        return str(self._path)

    __str__ = __fspath__

    def graph_alone(self) -> bytes | None:
        """The same model, with its large weights as external data that lies in this file. None if it has none."""
        content = _map(self._path)
        proto, weights = _parse(content)
        offsets = {name: _address(data) - _address(content) for name, data in weights.items()}
        aligned = (name for name, offset in offsets.items() if offset % MAPPED_ALIGNMENT == 0)
        large = {name for name in aligned if len(weights[name]) >= MAPPED_BYTES}
        if not large:
            return None
        for tensor in proto.graph.initializer:
            if tensor.name in large:
                protos.set_external(tensor, self._path.name, offsets[tensor.name], len(weights[tensor.name]))
            elif tensor.name in weights:
                tensor.raw_data = bytes(weights[tensor.name])
        return proto.SerializeToString()


def read_model(path: str | os.PathLike[str]) -> ir.Model:
    """The model in a file. Raises ModelFileError for one that is missing, damaged or beyond the limits."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"expected the path of an ONNX file, not {type(path).__name__}")
    try:
        model = _read(Path(path))
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror or error}") from error
    except Defect as error:
        raise ModelFileError(f"cannot read {path}: {error}") from None
    except (ValueError, ir.serde.SerdeError) as error:
        raise ModelFileError(f"cannot read {path}: it is not a valid ONNX model ({_root_cause(error)})") from error
    if isinstance(path, ModelFile):
        path.source_text.restore(model)
    return model


def data_files_of(path: Path) -> set[str]:
    """The locations of a model's external data; none if there is no readable model at `path`."""
    try:
        proto, _ = _parse(_map(path))
    except (OSError, Defect):
        return set()
    tensors = itertools.chain(proto.graph.initializer, protos.inner_tensors(proto))
    return {protos.external_entries(tensor).get("location", "") for tensor in filter(protos.is_external, tensors)}


def is_model(path: Path) -> bool:
    try:
        _parse(_map(path))
    except (OSError, Defect):
        return False
    return True


def read_metadata(path: Path) -> dict[str, str]:
    """The model's own entries; none if there is no readable model at `path`."""
    try:
        fields = wire.fields(_map(path))
        header = b"".join(field.encoded for field in fields if field.number == wire.METADATA)
        return {entry.key: entry.value for entry in onnx.ModelProto.FromString(header).metadata_props}
    except (OSError, Defect, DecodeError):
        return {}


def real_path(path: Path) -> Path:
    """`Path.resolve` raises RuntimeError at a loop of links."""
    return Path(os.path.realpath(path))


def _read(path: Path) -> ir.Model:
    proto, weights = _parse(_map(path))
    limits.check_limits(proto)
    map_data = functools.cache(functools.partial(_map_data_file, path))
    for tensor in protos.inner_tensors(proto):
        if protos.is_external(tensor):
            tensor.raw_data = bytes(_external_bytes(tensor, map_data))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        _check_stored_size(tensor, None)
    for tensor in proto.graph.initializer:
        if protos.is_external(tensor):
            weights[tensor.name] = _external_bytes(tensor, map_data)
        _check_stored_size(tensor, weights.get(tensor.name))
    model = ir.serde.deserialize_model(proto)
    for tensor in proto.graph.initializer:
        if tensor.name in weights and tensor.name in model.graph.initializers:
            model.graph.initializers[tensor.name].const_value = _tensor_over(weights[tensor.name], tensor)
    return model


def _map(path: Path) -> memoryview:
    if not path.exists():
        raise Defect("there is no such file")
    if not path.is_file():
        raise Defect("it is a folder" if path.is_dir() else "it is not a regular file")
    with path.open("rb") as file:
        is_empty = os.fstat(file.fileno()).st_size == 0
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _address(content: memoryview) -> int:
    return np.frombuffer(content, np.uint8).ctypes.data


def _parse(content: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model without the bytes of its large initializers, and those bytes by name."""
    if not content:
        raise Defect("the file is empty")
    for start, kind in _LOOKALIKES.items():
        if content[: len(start)] == start:
            raise Defect(f"it is not an ONNX model but {kind}")
    if len(content) > wire.MAX_MESSAGE_BYTES:
        raise Defect("it is over the limit of 2 GB for one ONNX file; larger weights belong in external data")
    proto, weights = onnx.ModelProto(), dict[str, memoryview]()
    try:
        _merge(proto, content, wire.GRAPH, lambda graph: _merge_graph(proto.graph, graph, weights))
    except DecodeError as error:
        if isinstance(error, wire.TruncatedError) and proto.ir_version:
            raise Defect("the file is truncated") from error
        too_deep = "depth" in str(error).lower() or "recursion" in str(error).lower()
        raise Defect(limits.TOO_DEEP if too_deep else "it is not an ONNX model, or it is damaged") from error
    if not proto.ir_version or not proto.HasField("graph") or not proto.opset_import:
        raise Defect("the file is truncated, or it is not an ONNX model")
    return proto, weights


def _merge_graph(graph: onnx.GraphProto, content: memoryview, weights: dict[str, memoryview]) -> None:
    def add_initializer(encoded: memoryview) -> None:
        tensor, found = graph.initializer.add(), list[memoryview]()
        _merge(tensor, encoded, wire.RAW_DATA, found.append)
        if found and len(found[-1]) >= _MIN_MAPPED_BYTES:
            weights[tensor.name] = found[-1]
        elif found:
            tensor.raw_data = bytes(found[-1])

    graph.SetInParent()
    _merge(graph, content, wire.INITIALIZER, add_initializer)


def _merge(
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    content: memoryview,
    number: int,
    divert: Callable[[memoryview], None],
) -> None:
    """Parse `content` into `message`, but hand each field with this `number` to `divert`."""
    for count, field in enumerate(wire.fields(content)):
        if count > limits.MAX_NODES:
            raise Defect(f"it has more entries than the limit of {limits.MAX_NODES:,}")
        if field.number == number and field.content is not None:
            divert(field.content)
        else:
            message.MergeFromString(bytes(field.encoded))


def _map_data_file(model_path: Path, location: str) -> memoryview:
    path = model_path.parent / location
    # A hub's cache links the model and its data into one other folder.
    folders = (real_path(model_path.parent), real_path(model_path).parent)
    escapes = Path(location).is_absolute() or ".." in Path(location).parts
    if escapes or not any(real_path(path).is_relative_to(folder) for folder in folders):
        raise Defect(f"its external data {location!r} points outside the model's folder")
    if not path.is_file():
        raise Defect(f"its external data file {location!r} is missing; it belongs beside the model")
    return _map(path)


def _external_bytes(tensor: onnx.TensorProto, map_data: Callable[[str], memoryview]) -> memoryview:
    entries, size = protos.external_entries(tensor), limits.declared_bytes(tensor)
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    data = map_data(location)
    if offset < 0 or int(entries.get("length", size)) not in (0, size):
        raise Defect(f"the offset or length of {tensor.name!r} in its external data does not fit its shape")
    if offset + size > len(data):
        raise Defect(f"its external data file {location!r} is truncated: {tensor.name!r} lies past the end")
    return data[offset : offset + size]


def _check_stored_size(tensor: onnx.TensorProto, mapped: memoryview | None) -> None:
    if tensor.data_type == onnx.TensorProto.STRING:
        is_complete = len(tensor.string_data) == math.prod(tensor.dims)
    elif mapped is not None or tensor.HasField("raw_data"):
        is_complete = limits.declared_bytes(tensor) == len(tensor.raw_data if mapped is None else mapped)
    else:
        size = limits.declared_bytes(tensor)
        entries = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
        is_complete = len(entries) >= min(size, math.prod(tensor.dims))
    if not is_complete:
        raise Defect(f"{tensor.name!r} declares the shape {list(tensor.dims)}, which its data does not fit")


def _tensor_over(data: memoryview, proto: onnx.TensorProto) -> ir.TensorProtocol:
    dtype = ir.DataType(proto.data_type)
    if dtype.bitwidth < 8:
        return ir.PackedTensor(np.frombuffer(data, np.uint8), dtype, shape=ir.Shape(proto.dims), name=proto.name)
    return ir.Tensor(np.frombuffer(data, dtype.numpy()).reshape(proto.dims), dtype, name=proto.name)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0][:200]
