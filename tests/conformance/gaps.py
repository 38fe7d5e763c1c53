"""Every known gap, with its reason. The tests expect exactly these, and the coverage pages list them."""

import dataclasses

from tests.conformance.judging import DTYPES, GRADIENT, TABLE


@dataclasses.dataclass(frozen=True)
class Gap:
    operators: str  # separated by spaces
    columns: str  # likewise
    verdict: str
    reason: str
    is_drawn: bool = True  # False if only other seeds' samples show it, so that the tests still expect ok

    def to_dict(self):
        reason = self.reason if self.is_drawn else f"On samples other than those drawn. {self.reason}"
        names = {"operators": self.operators.split(), "columns": self.columns.split()}
        return names | {"verdict": self.verdict, "reason": reason}


def _in(*dtypes):
    """The static and the dynamic columns of these dtypes."""
    return " ".join(f"{dtype} {dtype}/dynamic" for dtype in dtypes)


_REAL_DTYPES = [dtype for dtype in DTYPES if dtype != "complex64"]
_HALVES = _in("float16", "bfloat16")
_NO_COMPLEX32 = "The result is complex32, for which ONNX has no type."
EAGER_IS_OFF = "The file agrees with float64."
_COORDINATES = f"Eager's CPU kernel rounds the coordinates to half precision. {EAGER_IS_OFF}"
_PARTIAL_SUMS = f"Eager rounds its intermediate results to half precision. {EAGER_IS_OFF}"
_OVERFLOW = f"Eager's exp overflows to infinity in float16. {EAGER_IS_OFF}"
TIES = "The values are right, but among equal ones another index is chosen. PyTorch does not specify which."
_COMPLEX_CALLS = "It pads a complex tensor, and torch.onnx.export offers a custom table no complex calls."

GAPS = [
    Gap("chalf", f"{_in(*DTYPES)} {GRADIENT} {TABLE}", "refused", _NO_COMPLEX32),
    Gap("complex polar view_as_complex", _in("float16"), "refused", _NO_COMPLEX32),
    Gap("hash_tensor", f"{_in(*_REAL_DTYPES)} {TABLE}", "refused", "It has no lowering."),
    Gap("mode", f"{_HALVES} {_in('int64', 'bool')}", "WRONG", TIES),
    Gap("topk", _in("bfloat16", "int64"), "WRONG", TIES),
    Gap("kthvalue", _in("int64"), "WRONG", TIES),
    Gap("topk kthvalue", _HALVES, "WRONG", TIES, is_drawn=False),
    Gap("_unsafe_masked_index_put_accumulate", _HALVES, "WRONG", _PARTIAL_SUMS, is_drawn=False),
    Gap("matrix_exp", _HALVES, "refused", "Eager's own result is NaN in half precision."),
    Gap("grid_sampler_2d grid_sampler_3d", _HALVES, "WRONG", _COORDINATES),
    Gap("nn.functional.grid_sample", _in("bfloat16"), "WRONG", _COORDINATES),
    Gap("nn.functional.grid_sample", _in("float16"), "WRONG", _COORDINATES, is_drawn=False),
    Gap("nn.functional.soft_margin_loss", _in("float16"), "WRONG", _OVERFLOW),
    Gap("nn.functional.conv_transpose2d nn.functional.conv_transpose3d", _HALVES, "WRONG", _PARTIAL_SUMS),
    Gap("nn.functional.conv_transpose1d", "bfloat16/dynamic", "WRONG", _PARTIAL_SUMS),
    Gap("nn.functional.conv_transpose1d", f"{_in('float16')} bfloat16", "WRONG", _PARTIAL_SUMS, is_drawn=False),
    Gap("nn.functional.binary_cross_entropy_with_logits", _in("bfloat16"), "WRONG", _PARTIAL_SUMS, is_drawn=False),
    Gap(
        "nn.functional.conv2d",
        _in("float16"),
        "WRONG",
        "With dilation and padding, eager's float16 CPU kernel departs from its own float32 result; the file does not.",
        is_drawn=False,
    ),
    Gap("logcumsumexp", GRADIENT, "WRONG", "At inputs of 10,000, eager's own gradient is 2e-3 from its float64 one."),
    Gap("fft.fftn fft.ifftn", TABLE, "refused", _COMPLEX_CALLS),
    Gap("fft.fft2 fft.ifft2", TABLE, "refused", _COMPLEX_CALLS, is_drawn=False),
]


def gap_of(name, column):
    drawn = (gap for gap in GAPS if gap.is_drawn)
    return next((gap for gap in drawn if name in gap.operators.split() and column in gap.columns.split()), None)
