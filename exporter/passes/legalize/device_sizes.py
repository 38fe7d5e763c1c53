"""Making on the device the sizes that CUDA nodes compute with, where ONNX Runtime would copy them from the host."""

from __future__ import annotations

import onnx_ir as ir

from exporter.cuda.partitioning import LONGEST_SHAPE, Partition, Place
from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.editing import Builder, Editor
from exporter.graph.guards import is_guard
from exporter.graph.matching import made_by
from exporter.graph.naming import register_constants
from onnx_ops.kernels.inference import infer_shape


def make_sizes_on_device(model: ir.Model) -> None:
    mover = _Mover(model)
    for copy in mover.partition.copies:
        if copy.to_device and mover.is_size(copy.value):
            for reader in copy.readers:
                mover.feed(reader)
    for node in mover.partition.places:
        if mover.partition.drags_input_to_host(node):
            mover.feed(node)
    if mover.editor.has_replaced:
        remove_dead_nodes(model.graph)
        register_constants(model.graph)


class _Mover:
    """Gives sizes on the host a twin on the device."""

    def __init__(self, model: ir.Model) -> None:
        self.partition = Partition(model)
        self.editor = Editor(model)
        self._twins: dict[ir.Value, ir.Value | None] = {}

    def is_size(self, value: ir.Value | None) -> bool:
        node = None if value is None else self.partition.source(value).producer()
        place = None if node is None else self.partition.places.get(node)
        return place is Place.SHAPES or (place is Place.CUDA and made_by(value, "Shape", "Size") is not None)

    def feed(self, node: ir.Node) -> None:
        """Give a node, for each size that it reads as data, the twin on the device."""
        operator = None if is_guard(node) else self.partition.support(node).operator
        for index, value in enumerate(node.inputs):
            is_data = operator is not None and index not in operator.host_inputs
            if is_data and value is not None and self.is_size(value) and (twin := self._twin(value)) is not None:
                self.editor.rewire(node, index, twin)

    def _twin(self, size: ir.Value) -> ir.Value | None:
        size = self.partition.source(size)
        if size not in self._twins:
            node = size.producer()
            assert node is not None
            build = Builder(self.editor, node, after=True)
            twin = _carried_across(build, size)
            self._twins[size] = self._recomputed(build, node) if twin is None else twin
        return self._twins[size]

    def _recomputed(self, build: Builder, node: ir.Node) -> ir.Value | None:
        support = self.partition.support(node)
        if self.partition.places[node] is not Place.SHAPES or not support.cuda or len(node.outputs) > 1:
            return None
        if is_guard(node):  # on the device, it would not raise
            return None
        sizes = [value for value in node.inputs if value is not None and self.is_size(value)]
        if any(self._twin(size) is None for size in sizes):
            return None
        inputs = [self._twin(value) if value in sizes else value for value in node.inputs]
        twin = self.editor.value(node.outputs[0].dtype, node.outputs[0].shape)
        build.add(node.op_type, inputs, [twin], **node.attributes)
        return twin


def _carried_across(build: Builder, size: ir.Value) -> ir.Value | None:
    """Range reads its bounds on the host and writes on the device, so a Range of just n carries n across."""
    shape = infer_shape(size)
    if size.dtype != ir.DataType.INT64 or shape is None or not shape.is_static() or len(shape) > 1:
        return None
    if len(shape) and not 0 < shape.numpy()[0] <= LONGEST_SHAPE:
        return None
    scalars = [build("Gather", size, index) for index in range(shape.numpy()[0])] if len(shape) else [size]
    # Counting down, since the largest int64 is a common bound and has no successor.
    pieces = [build("Range", scalar, build("Sub", scalar, 1), -1) for scalar in scalars]
    if not len(shape):
        return build("Reshape", pieces[0], [], dims=())
    return build("Concat", *pieces, axis=0, dims=shape)
