"""Our onnxscript evaluator: it records `op.Add(x, 1)` as a node instead of computing it."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript
from onnxscript import evaluator

from onnx_ops.core.arguments import Named
from onnx_ops.core.dtypes import BOOL, FLOAT, INT64, DType
from onnx_ops.core.values import Value
from onnx_ops.errors import Unsupported
from onnx_ops.kernels.inference import infer_outputs, infer_shape
from onnx_ops.kernels.signatures import OpSignature, Parameter, signature_of

OPSETS = range(18, 25)


class Recorder:
    """Collects nodes. Constants are values without a producer, for the owner to turn into initializers."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self.metadata: dict[str, str] = {}  # copied onto each new node
        self.functions: dict[ir.OperatorIdentifier, ir.Function] = {}
        self.opset_imports = {"": opset}
        self.size_sources: dict[str, tuple[Value, int]] = {}  # where best to read each dynamic size
        self.memo: collections.ChainMap[object, Value] = collections.ChainMap()  # values that are in scope
        self._constants: dict[tuple[DType, tuple[int, ...], bytes], Value] = {}
        self._names = (f"v{number}" for number in itertools.count())

    @contextlib.contextmanager
    def recording(self) -> Iterator[Recorder]:
        with evaluator.default_as(self):
            yield self

    def eval_op(self, op: onnxscript.values.Op, args: Sequence[object], kwargs: Named) -> Value | Sequence[Value]:
        """Record a call such as `op.Add(x, y)`, written against any opset, in ours."""
        if op.domain:
            self.opset_imports.setdefault(op.domain, op.opset.version)
            if not onnx.defs.has(op.name, op.opset.version, op.domain):
                return self.emit_foreign(op.domain, op.name, args, kwargs, [None])[0]
        written = signature_of(op.name, op.opset.version, op.domain)
        # Defaults are left out, so that older opsets take the node too. Fusers expect to find axes and floats.
        attributes = {
            name: value
            for name, value in kwargs.items()
            if value is not None and (name == "axis" or isinstance(value, float) or value != written.defaults.get(name))
        }
        outputs = self.emit(op.name, args, attributes, domain=op.domain)
        return outputs[0] if len(outputs) == 1 and op.name != "Split" else outputs

    def eval_function(
        self, function: onnxscript.OnnxFunction, args: Sequence[object], kwargs: Named
    ) -> Value | Sequence[Value]:
        """Record a call to a function compiled with `onnxscript.script`."""
        body = ir.serde.deserialize_function(function.to_function_proto())
        for callee in function.function_ir.get_called_functions().values():
            called = ir.serde.deserialize_function(callee.to_function_proto())
            self.functions.setdefault(called.identifier(), called)
        self.functions.setdefault(body.identifier(), body)
        self.opset_imports = {body.domain: 1, **body.opset_imports, **self.opset_imports}
        names = [parameter.name for parameter in function.op_signature.params]
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        like = next((argument.dtype for argument in named.values() if isinstance(argument, Value)), None)
        inputs = [self.value(named.pop(formal.name or "", None), like) for formal in body.inputs]
        attributes = ir.convenience.convert_attributes({k: v for k, v in named.items() if k in body.attributes})
        outputs = self._append(body.domain, body.name, inputs, attributes, [None] * len(body.outputs))
        return outputs[0] if len(outputs) == 1 else outputs

    def emit(self, op_type: str, operands: Sequence[object], attributes: Named, *, domain: str = "") -> Sequence[Value]:
        """Record one node, as the schema of our own opset describes it."""
        if op_type == "Constant":
            return [self._constant_from(attributes)]
        signature = signature_of(op_type, self.opset_imports[domain], domain)
        if len(operands) > signature.schema.max_input or not attributes.keys() <= signature.attribute_types.keys():
            raise Unsupported(f"it needs a form of the ONNX op {op_type} that opset {self.opset} lacks")
        inputs, bound = self._bind(signature, operands)
        count = _count_outputs(op_type, signature, inputs, attributes)
        dtypes = [_output_dtype(signature.output_at(index), bound) for index in range(count)]
        if op_type == "Cast":
            dtypes = [DType(attributes["to"])]
        if op_type == "Split" and len(inputs) > 1:
            attributes = {name: value for name, value in attributes.items() if name != "num_outputs"}
        typed = [_attribute(name, value, signature) for name, value in attributes.items()]
        outputs = self._append(domain, op_type, inputs, typed, dtypes)
        if None in dtypes and not any(attribute.type == ir.AttributeType.GRAPH for attribute in typed):
            for value in inputs:
                if value is not None:
                    infer_shape(value)
            infer_outputs(self.nodes[-1])
        return outputs

    def emit_foreign(
        self, domain: str, op_type: str, operands: Sequence[object], attributes: Named, dtypes: Sequence[DType | None]
    ) -> Sequence[Value]:
        """Record a node just as it is given, such as one of a custom domain, which has no schema."""
        inputs = [self.value(operand) for operand in operands]
        typed = ir.convenience.convert_attributes(attributes)
        return self._append(domain, op_type, inputs, typed, dtypes)

    def constant(self, elements: object, dtype: DType | None = None) -> Value:
        """A constant, shared with every equal one. Elements convert as PyTorch's do: they wrap, or overflow to inf."""
        array = np.asarray(elements)
        dtype = dtype or _natural_dtype(elements, array)
        with np.errstate(all="ignore"):
            array = array.astype(dtype.numpy(), copy=False)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.new_value(dtype, ir.Shape(array.shape), const_value=ir.Tensor(array, dtype))
        return self._constants[key]

    def value(self, operand: object, dtype: DType | None = None) -> Any:
        """An operand as a value. Numbers, and lists of them, take the given dtype; tensors keep their own."""
        if isinstance(operand, Value):
            return operand.to(dtype) if dtype and operand.is_number else operand
        if operand is None:
            return None
        if isinstance(operand, (list, tuple)) and any(isinstance(item, Value) for item in operand):
            return self._vector(operand).to(dtype or INT64)
        if isinstance(operand, float) and dtype and not dtype.is_floating_point() and not operand.is_integer():
            raise TypeError(f"{operand} is not a value of type {dtype}")
        return self.constant(operand, dtype)

    def new_value(
        self, dtype: DType | None, shape: ir.Shape | None = None, const_value: ir.TensorProtocol | None = None
    ) -> Value:
        return Value(dtype, shape, name=next(self._names), const_value=const_value)

    def size_of(self, value: Value, axis: int) -> Value:
        symbol = value.dims[axis].value  # type: ignore[union-attr]
        key = symbol or (value, axis)
        if key not in self.memo:
            value, axis = self.size_sources.get(symbol or "", (value, axis))
            (vector,) = self.emit("Shape", [value], {"start": axis, "end": axis + 1})
            self.memo[key] = size = self.emit("Squeeze", [vector.shaped([1])], {})[0].as_number()
            size.symbol = symbol
        return self.memo[key]

    def subgraph(self, inputs: Sequence[Value], body: Callable[..., Sequence[Value]]) -> ir.Graph:
        """Record `body(*inputs)` as a graph of its own, which may read every value in scope."""
        outer = self.nodes, self.memo
        self.nodes, self.memo = [], self.memo.new_child()
        try:
            results = [self.value(result) for result in body(*inputs)]
            # Each output must be a distinct value that the subgraph itself produces.
            outputs = [self.emit("Identity", [result], {})[0] for result in results]
            for output, result in zip(outputs, results, strict=True):
                output.shape = infer_shape(result)
            return ir.Graph(inputs, outputs, nodes=self.nodes, name=f"body_{next(self._names)}")
        finally:
            self.nodes, self.memo = outer

    def _bind(self, signature: OpSignature, operands: Sequence[object]) -> tuple[list[Value], dict[str | None, DType]]:
        """Turn operands into values, giving numbers the dtype of the tensors that they meet."""
        bound: dict[str | None, DType] = {}
        parameters = [signature.input_at(index) for index in range(len(operands))]
        for numbers in (False, True):
            for parameter, operand in zip(parameters, operands, strict=True):
                if isinstance(operand, Value) and operand.is_number == numbers and _is_tensor(operand):
                    if numbers and parameter.dtypes and operand.dtype not in parameter.dtypes:
                        continue
                    agreed = bound.setdefault(parameter.variable, operand.dtype)
                    if agreed != operand.dtype and parameter.variable and not numbers:
                        raise TypeError(f"{signature.schema.name} got both {agreed} and {operand.dtype}")
        bound.pop(None, None)
        inputs = []
        for parameter, operand in zip(parameters, operands, strict=True):
            inputs.append(value := self.value(operand, _output_dtype(parameter, bound)))
            if value is not None and parameter.variable and _is_tensor(value):
                bound.setdefault(parameter.variable, value.dtype)
        return inputs, bound

    def _vector(self, sizes: Sequence[Any]) -> Value:
        key = tuple(sizes)
        if key not in self.memo:
            pieces: list[Value] = []
            for dynamic, run in itertools.groupby(sizes, lambda size: isinstance(size, Value)):
                items = list(run)
                pieces += map(self._one_element, items) if dynamic else [self.constant(items, INT64)]
            vector = self.emit("Concat", pieces, {"axis": 0})[0] if len(pieces) > 1 else pieces[0]
            self.memo[key] = vector.shaped([len(sizes)])
        return self.memo[key]

    def _one_element(self, size: Value) -> Value:
        producer = size.producer()
        if size.symbol and producer is not None and producer.op_type == "Squeeze":
            return producer.inputs[0]  # type: ignore[return-value]
        return self.emit("Reshape", [size.to(INT64), [1]], {})[0].shaped([1])

    def _constant_from(self, attributes: Named) -> Value:
        ((name, content),) = attributes.items()
        if name == "value":
            return self.constant(ir.tensor(content).numpy())
        return self.constant(content, FLOAT if name.startswith("value_float") else INT64)

    def _append(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Value],
        attributes: Sequence[ir.Attr],
        dtypes: Sequence[DType | None],
    ) -> Sequence[Value]:
        outputs = tuple(map(self.new_value, dtypes))
        version = None if domain else self.opset
        node = ir.Node(domain, op_type, inputs, attributes, outputs=outputs, version=version)
        node.metadata_props.update(self.metadata)
        self.nodes.append(node)
        return outputs


def active() -> Recorder:
    return evaluator.default()


def _is_tensor(value: Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def _natural_dtype(elements: object, array: np.ndarray) -> DType:
    if isinstance(elements, (np.ndarray, np.generic)):
        return DType.from_numpy(array.dtype)
    if array.dtype == np.float64 and array.size:
        return FLOAT
    return BOOL if array.dtype == np.bool_ else INT64


def _output_dtype(parameter: Parameter, bound: Mapping[str | None, DType]) -> DType | None:
    return parameter.dtypes[0] if len(parameter.dtypes) == 1 else bound.get(parameter.variable)


def _count_outputs(op_type: str, signature: OpSignature, inputs: Sequence[Value], attributes: Named) -> int:
    match op_type:
        case "Split":
            return attributes.get("num_outputs") or inputs[1].static_size(0)
        case "BatchNormalization" if not attributes.get("training_mode"):
            return 1
        case "If":
            return len(attributes["then_branch"].outputs)
        case "Loop":
            return len(attributes["body"].outputs) - 1
        case "Scan":
            return len(attributes["body"].outputs)
    return len(signature.outputs)


def _attribute(name: str, value: Any, signature: OpSignature) -> ir.Attr:
    kind = signature.attribute_types[name]
    if isinstance(value, Value) or (isinstance(value, (list, tuple)) and any(isinstance(v, Value) for v in value)):
        raise Unsupported(f"ONNX needs a static {name} for {signature.schema.name}")
    match kind:
        case ir.AttributeType.INT:
            value = int(value)
        case ir.AttributeType.INTS:
            value = tuple(map(int, value))
        case ir.AttributeType.FLOAT:
            value = float(value)
        case ir.AttributeType.TENSOR:
            value = ir.tensor(value)
    return ir.Attr(name, kind, value)
