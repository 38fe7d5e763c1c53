"""Making on the device the sizes that CUDA nodes compute with, where ONNX Runtime would copy them from the host."""

from __future__ import annotations

import onnx_ir as ir

from exporter.optimizer.editing import Builder, Editor
from exporter.targets.partitioning import Partition, Place
from onnx_ops.core.inference import infer_shape

_LONGEST_VECTOR = 8


def make_sizes_on_device(model: ir.Model) -> None:
    """Range reads its bounds on the host and writes on the device, so a Range of just n carries n across."""
    partition, editor = Partition(model), Editor(model, "device")
    twins: dict[ir.Value, ir.Value | None] = {}

    def is_size(value: ir.Value | None) -> bool:
        node = None if value is None else partition.source(value).producer()
        place = None if node is None else partition.places.get(node)
        return place is Place.SHAPES or (node is not None and place is Place.CUDA and node.op_type in ("Shape", "Size"))

    def twin_of(value: ir.Value) -> ir.Value | None:
        value = partition.source(value)
        if value not in twins:
            node = value.producer()
            assert node is not None
            build = Builder(editor, node, after=True)
            twin = _carried_across(build, value)
            twins[value] = twin if twin is not None else recomputed(build, node, value)
        return twins[value]

    def recomputed(build: Builder, node: ir.Node, value: ir.Value) -> ir.Value | None:
        support = partition.support(node)
        if partition.places[node] is not Place.SHAPES or not support.cuda or len(node.outputs) > 1:
            return None
        inputs = list(node.inputs)
        for index, operand in enumerate(node.inputs):
            if operand is not None and is_size(operand):
                inputs[index] = twin_of(operand)
                if inputs[index] is None:
                    return None
        twin = editor.value(value.dtype, value.shape)
        build.add(node.op_type, inputs, [twin], **node.attributes)
        return twin

    for copy in partition.copies:
        if copy.to_device and is_size(copy.value) and (twin := twin_of(copy.value)) is not None:
            for reader in copy.readers:
                operator = partition.support(reader).operator
                for index, value in enumerate(reader.inputs):
                    is_data = operator is not None and index not in operator.host_inputs
                    if is_data and value is not None and partition.source(value) is copy.value:
                        reader.replace_input_with(index, twin)
                        editor.may_be_unused(value)
    for twin in twins.values():
        if twin is not None:
            editor.may_be_unused(twin)
    editor.remove_unused()


def _carried_across(build: Builder, size: ir.Value) -> ir.Value | None:
    shape = infer_shape(size)
    if size.dtype != ir.DataType.INT64 or shape is None or not shape.is_static() or len(shape) > 1:
        return None
    if len(shape) and not 0 < shape.numpy()[0] <= _LONGEST_VECTOR:
        return None
    scalars = [build("Gather", size, index) for index in range(shape.numpy()[0])] if len(shape) else [size]
    # Counting down, since the largest int64 is a common bound and has no successor.
    pieces = [build("Range", scalar, build("Sub", scalar, 1), -1) for scalar in scalars]
    if not len(shape):
        return build("Reshape", pieces[0], [], dims=())
    return build("Concat", *pieces, axis=0, dims=shape)
