import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_exports, op_counts


def sample(*shape, dtype=torch.float32):
    return torch.randint(-9, 9, shape) if dtype == torch.int64 else torch.randn(shape, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.complex64])
def test_convolutions_of_a_dynamic_image(dtype):
    def convolve(image, weight, bias):
        return (
            F.conv2d(image, weight, bias, stride=(2, 1), padding=(0, 3), groups=2),
            F.conv2d(image[0], weight, padding="same", dilation=(1, 2), groups=2),
            F.conv_transpose2d(image, weight, bias, stride=2, padding=1, output_padding=(1, 0), groups=2),
            F.conv_transpose2d(image, weight, bias, dilation=3, output_padding=2, groups=2),
        )

    weights = sample(4, 2, 2, 3, dtype=dtype), sample(4, dtype=dtype)
    more = [(sample(1, 4, 9, 4, dtype=dtype), *weights)]
    assert_exports(convolve, sample(2, 4, 6, 7, dtype=dtype), *weights, dynamic=[[0, 2, 3], None, None], more=more)


def test_plain_layers_are_one_node_each():
    model = nn.Sequential(nn.Conv3d(2, 3, 2, padding="same", bias=False), nn.ConvTranspose3d(3, 2, 3, 2, 1, 1))
    assert op_counts(assert_exports(model, torch.randn(1, 2, 3, 4, 5))) == {"Conv": 1, "ConvTranspose": 1}


def test_one_group_for_each_image_of_a_dynamic_batch():
    def correlate(images, kernels):
        return F.conv2d(images.flatten(0, 1)[None], kernels.flatten(0, 1)[:, None], groups=images.shape[0] * 3)

    more = [(torch.randn(4, 3, 5, 5), torch.randn(4, 3, 2, 2))]
    assert_exports(correlate, torch.randn(2, 3, 5, 5), torch.randn(2, 3, 2, 2), dynamic=[[0], [0]], more=more)


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_of_a_convolution(transposed):
    def gradients(image, weight):
        geometry = [3, 2], [1, 1], [2, 1], transposed, [int(transposed), 0], 2
        upstream = torch.ops.aten.convolution(image, weight, None, *geometry).sin()
        return torch.ops.aten.convolution_backward(upstream, image, weight, [4], *geometry, [True] * 3)

    assert_exports(gradients, torch.randn(2, 4, 8, 7), torch.randn(4, 2, 2, 3))


def test_patches_and_shuffles_of_a_dynamic_image():
    def rearrange(image):
        window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 0), "stride": (1, 2)}
        patches, fine = F.unfold(image, **window), F.pixel_shuffle(image, 2)
        shuffled = F.pixel_unshuffle(fine, 2), F.pixel_shuffle(image.long(), 2), F.channel_shuffle(image, 2)
        return patches, F.fold(patches, image.shape[2:], **window), fine, shuffled

    assert_exports(rearrange, torch.randn(2, 8, 5, 7), dynamic=[[0, 2, 3]], more=[(torch.randn(3, 8, 6, 10),)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_that_crops_or_depends_on_sizes(mode):
    def pad(x):
        return F.pad(x, (3, -2, -1, 2), mode), F.pad(x, (0, -x.shape[3] % 4, 1, 0), mode)

    more = [(torch.randn(1, 2, 4, 8),), (torch.randn(1, 2, 7, 9),)]
    assert_exports(pad, torch.randn(1, 2, 5, 6), dynamic=[[2, 3]], more=more)


def test_a_complex_tensor_is_padded_with_a_real_value():
    assert_exports(lambda z: F.pad(z, (1, 2), value=3.0), torch.randn(2, 3, dtype=torch.complex64))
