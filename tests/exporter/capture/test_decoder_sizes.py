"""The sizes in the decoders of segmentation models."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_exports


def test_a_group_norm_on_one_pixel_leaves_the_image_dynamic():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 8, 1), nn.GroupNorm(2, 8))
    assert_exports(model, torch.randn(2, 3, 8, 16), dynamic=[[0, 2, 3]], more=[(torch.randn(1, 3, 20, 8),)])


def test_skip_connections_that_pad_odd_sizes():
    def run(x):
        skips = [x]
        for _ in range(4):
            skips.append(F.max_pool2d(skips[-1], 2))
        x = skips.pop()
        for skip in reversed(skips):
            x, pads = F.interpolate(x, scale_factor=2.0), [0] * 4
            for axis in range(2):
                if skip.shape[-axis - 1] != x.shape[-axis - 1]:
                    pads[axis * 2 + 1] = 1
            x = torch.cat([skip, F.pad(x, pads, "replicate")], 1)
        return x

    assert_exports(run, torch.randn(1, 1, 32, 64), dynamic=[[2, 3]], more=[(torch.randn(1, 1, 39, 21),)])
