import pytest
import torch
import torch.ao.quantization.fx._decomposed

from tests.support import assert_exports, op_counts

quantized = torch.ops.quantized_decomposed
RANGES = [(-128, 127, torch.int8), (-8, 7, torch.int8), (0, 255, torch.uint8), (0, 127, torch.uint8)]


@pytest.mark.parametrize("limits", RANGES)
def test_per_tensor_and_per_channel_become_the_native_ops(limits):
    def program(x, scales, zeros):
        whole = quantized.quantize_per_tensor(x, 0.013, 3, *limits)
        rows = quantized.quantize_per_channel(x, scales, zeros, 1, *limits)
        back = quantized.dequantize_per_tensor(whole, 0.013, 3, *limits, out_dtype=torch.float16)
        return whole, rows, back, quantized.dequantize_per_channel(rows, scales, zeros, 1, *limits)

    counts = op_counts(assert_exports(program, torch.randn(4, 3, 5), torch.rand(3) / 30, torch.tensor([0, 2, 5])))
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (2, 2)


@pytest.mark.parametrize("choose", [quantized.choose_qparams, quantized.choose_qparams_symmetric])
@pytest.mark.parametrize("limits", [RANGES[0], RANGES[2]])
def test_parameters_chosen_at_run_time(choose, limits):
    def program(x):
        scale, zero = choose.tensor(x, *limits[:2], 1e-7, limits[2])
        codes = quantized.quantize_per_tensor.tensor(x, scale, zero, *limits)
        return scale.float(), zero, quantized.dequantize_per_tensor.tensor(codes, scale, zero, *limits)

    assert_exports(program, torch.randn(4, 5))


def test_tokens_groups_and_wide_codes():
    def program(x, scales, zeros):
        by_token = quantized.quantize_per_token(x, scales[:, :1], zeros[:, :1], *RANGES[0])
        by_group = quantized.quantize_per_channel_group(x, scales, zeros, *RANGES[1], 4)
        wide = quantized.quantize_per_tensor(x, 1e-3, 7, -(2**15), 2**15 - 1, torch.int16)
        return (
            quantized.dequantize_per_token(by_token, scales[:, :1], zeros[:, :1], *RANGES[0], torch.float32),
            quantized.dequantize_per_channel_group(by_group, scales, zeros, *RANGES[1], 4, torch.float32),
            quantized.dequantize_per_tensor(wide, 1e-3, 7, -(2**15), 2**15 - 1, torch.int16),
        )

    assert_exports(program, torch.randn(3, 8), torch.rand(3, 2) / 4, torch.randint(-2, 3, (3, 2)))


def test_fake_quantization():
    def program(x, scales, zeros):
        whole = torch.fake_quantize_per_tensor_affine(x, 0.1, 2, 0, 15)
        return whole, torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -128, 127)

    assert_exports(program, torch.randn(3, 8), torch.rand(3) / 9, torch.tensor([0, 1, -3], dtype=torch.int32))


@pytest.mark.parametrize("choose", [quantized.choose_qparams_per_token, quantized.choose_qparams_per_token_asymmetric])
def test_parameters_chosen_for_each_token(choose):
    def program(x):
        scales, zeros = choose(x, torch.int8)
        return scales, zeros, quantized.quantize_per_token(x, scales, zeros, -128, 127, torch.int8)

    tokens = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    assert_exports(program, tokens, dynamic=[[1]], more=[(tokens.abs()[:, :3],), (torch.zeros(2, 1, 8),)])


def test_fake_quantization_and_conversion():
    def program(x, scales, zeros):
        rounded = quantized.fake_quant_per_channel(x, scales, zeros, 1, -8, 7)
        return rounded, quantized.convert_element_type.no_fuse(x, torch.float16)

    assert_exports(
        program, torch.linspace(-2, 2, 6).view(2, 3), torch.tensor([0.13, 0.3, 0.07]), torch.tensor([0, 1, 2])
    )


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
)
@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16])
def test_float8_rounds_and_overflows_as_in_eager(source, dtype):
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    numbers = torch.cat([every_half.float(), torch.tensor([7e4, -1e9, 3e38])]).to(source)
    assert_exports(lambda x: x.to(dtype).float(), numbers, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("step", [0.1, 0.013, 0.25])
def test_ties_are_broken_as_in_eager(step, dtype):
    def program(x, scales, zeros):
        once = torch.fake_quantize_per_tensor_affine(x, step, 3, -128, 127)
        return (
            once,
            torch.fake_quantize_per_tensor_affine(once, 2 * step, 0, -128, 127),
            torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7),
            quantized.quantize_per_tensor(x.float(), step, 3, *RANGES[0]),
            quantized.quantize_per_channel(x.float(), scales, zeros, 0, *RANGES[0]),
            quantized.quantize_per_channel(x.float(), scales.double(), zeros, 0, *RANGES[0]),
        )

    ties = (torch.arange(-140, 140) + 0.5) * step
    x = torch.stack([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)]).to(dtype)
    assert_exports(program, x, torch.full([3], step), torch.tensor([3, 0, 1], dtype=torch.int32), tolerance=1e-6)


def test_nothing_stands_between_a_layer_and_its_rounding():
    def program(x, weight):
        def rounded(y):
            return torch.fake_quantize_per_tensor_affine(y, 0.1, 0, 0, 255)

        return rounded(torch.max_pool2d(rounded(torch.conv2d(x, weight).relu()), 2))

    counts = op_counts(assert_exports(program, torch.ones(1, 2, 4, 4), torch.ones(3, 2, 1, 1)))
    assert counts == {"Conv": 1, "Relu": 1, "MaxPool": 1, "QuantizeLinear": 2, "DequantizeLinear": 2}
