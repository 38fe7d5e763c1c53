"""Powers, exponentials and activations."""

import math

from onnx_ops.core import BOOL, COMMON, INT_TO_FLOAT, Value, aten, lowers, op, opset_version, prims

for _name in ("Exp", "Log", "Sqrt", "Tanh", "Sin", "Cos", "Erf"):
    lowers(f"aten.{_name.lower()}", f"prims.{_name.lower()}", promote=INT_TO_FLOAT)(getattr(op, _name))
lowers(aten.sigmoid, promote=INT_TO_FLOAT)(op.Sigmoid)


@lowers(aten.pow, prims.pow, promote=COMMON)
def power(self: Value, exponent: Value) -> Value:
    return op.Pow(self, exponent)


@lowers(aten.rsqrt, prims.rsqrt, promote=INT_TO_FLOAT)
def rsqrt(self: Value) -> Value:
    return op.Reciprocal(op.Sqrt(self))


@lowers(aten.relu)
def relu(self: Value) -> Value:
    return op.Relu(self) if self.dtype.is_floating_point() else op.Max(self, 0)


@lowers(aten.silu)
def silu(self: Value) -> Value:
    return self * op.Sigmoid(self)


@lowers(aten.gelu)
def gelu(self: Value, *, approximate: str) -> Value:
    if opset_version() >= 20:
        return op.Gelu(self, approximate=approximate)
    if approximate == "tanh":
        return self * 0.5 * (op.Tanh((self + op.Pow(self, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return self * (op.Erf(self / math.sqrt(2)) + 1) * 0.5


@lowers(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def dropout(self: Value, p: float, train: bool) -> Value:
    return op.Dropout(self, p, True)[0] if train and p else self


@lowers(aten.eq, prims.eq, promote=COMMON)
def eq(self: Value, other: Value) -> Value:
    return op.Equal(self, other)


@lowers(aten.ne, prims.ne, promote=COMMON)
def ne(self: Value, other: Value) -> Value:
    return ~op.Equal(self, other)


for _name, _op in dict(lt=op.Less, le=op.LessOrEqual, gt=op.Greater, ge=op.GreaterOrEqual).items():
    lowers(f"aten.{_name}", f"prims.{_name}", promote=COMMON)(_op)
lowers(aten.maximum, aten.max.other, prims.maximum, promote=COMMON)(op.Max)
lowers(aten.minimum, aten.min.other, prims.minimum, promote=COMMON)(op.Min)
for _name in ("and", "or", "xor"):
    _method = getattr(Value, f"__{_name}__")
    lowers(f"aten.__{_name}__", f"aten.bitwise_{_name}", f"prims.bitwise_{_name}", promote=COMMON)(_method)
    lowers(f"aten.logical_{_name}")(lambda a, b, method=_method: method(a.to(BOOL), b.to(BOOL)))
lowers(aten.bitwise_not, prims.bitwise_not)(Value.__invert__)
lowers(aten.logical_not)(lambda a: ~a.to(BOOL))


@lowers(
    aten.where.self,
    aten.where.ScalarOther,
    aten.where.ScalarSelf,
    aten.where.Scalar,
    promote=COMMON,
    operands=["self", "other"],
)
@lowers(prims.where)
def where(condition: Value, self: Value, other: Value) -> Value:
    return op.Where(condition, self, other)


@lowers(aten.masked_fill)
def masked_fill(self: Value, mask: Value, value: Value) -> Value:
    from onnx_ops.core import cast

    return op.Where(mask, cast(value, self.dtype), self)


@lowers(aten.clamp, aten.clip, aten.clamp_min, promote=COMMON)
def clamp(self: Value, low: Value | None, high: Value | None = None) -> Value:
    if all(bound is None or not bound.rank for bound in (low, high)):
        return op.Clip(self, low, high)
    self = self if low is None else op.Max(self, low)
    return self if high is None else op.Min(self, high)


@lowers(aten.clamp_max, promote=COMMON)
def clamp_max(self: Value, high: Value) -> Value:
    return clamp(self, None, high)
