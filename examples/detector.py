"""A detector with its preprocessing: any number of images of any sizes go in, and a list of results comes out."""

import torch
import torch.nn.functional as F
from torchvision.ops import nms

import exporter

SIDE, STRIDE = 32, 8


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Conv2d(3, 5, STRIDE, STRIDE)  # for each cell, a score and the distances to four edges
        middles = (torch.arange(SIDE // STRIDE) + 0.5) * STRIDE / SIDE
        self.centers = torch.cartesian_prod(middles, middles).flip(1)

    def forward(self, images: list[torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        resized = [F.interpolate(image[None] / 127.5 - 1, (SIDE, SIDE), mode="bilinear") for image in images]
        cells = self.head(torch.cat(resized)).flatten(2).transpose(1, 2).sigmoid()
        results = []
        for image, predicted in zip(images, cells, strict=True):
            scores, reach = predicted[:, 0], predicted[:, 1:] / 2
            corners = torch.cat([self.centers - reach[:, :2], self.centers + reach[:, 2:]], 1).clamp(0, 1)
            boxes = corners * torch.tensor([image.shape[2], image.shape[1]] * 2)
            kept = nms(boxes, scores, 0.3)
            results.append({"boxes": boxes[kept], "scores": scores[kept]})
        return results


def photos(*sizes: tuple[int, int]) -> list[torch.Tensor]:
    return [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]


torch.manual_seed(0)
detector = Detector().eval()
exporter.export(detector, (photos((40, 60), (50, 30)),), "detector.onnx", more_inputs=[(photos((64, 48)),)])
album = photos((20, 90), (100, 100), (33, 47))
torch.testing.assert_close(exporter.load("detector.onnx")(album), detector(album), rtol=1e-4, atol=1e-3)
