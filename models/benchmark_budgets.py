"""ResNet-18 in int8 at several budgets, beside ONNX Runtime's `quantize_static` of torch.onnx.export's file.

    python -m models.benchmark_budgets [--budgets LOSS...] [--target cpu|portable] [--crops N]

The images are random crops of the photographs that scikit-learn and scikit-image ship. Agreement is the share of crops,
other than those for calibration, that get the top class of float32. A time is the median CPU time for one image.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static
from PIL import Image
from torchvision import transforms

import exporter
from exporter.text import print_table
from models.benchmark_graphs import start

_OF_SCIKIT_IMAGE = ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket")
_CALIBRATION, _BATCH = 64, 4  # images


def crops(count: int, seed: int) -> torch.Tensor:
    import skimage.data
    from sklearn.datasets import load_sample_images

    arrays = [*load_sample_images().images, *(getattr(skimage.data, name)() for name in _OF_SCIKIT_IMAGE)]
    photographs = [Image.fromarray(array).convert("RGB") for array in arrays]
    steps = [
        transforms.RandomResizedCrop(224, scale=(0.25, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
    crop = transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    torch.manual_seed(seed)
    return torch.stack([crop(photographs[place % len(photographs)]) for place in range(count)])


class _Reader(CalibrationDataReader):
    def __init__(self, images: torch.Tensor) -> None:
        self._batches = iter(images.split(_BATCH))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"x": batch.numpy()} for batch in self._batches), None)


def write_files(folder: Path, budgets: list[float], target: str) -> dict[str, tuple[Path, str]]:
    """Each with the number of its layers in int8."""
    model, images = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), crops(_CALIBRATION, seed=0)
    images = images[torch.randperm(len(images))]
    options: dict[str, Any] = {"args": (images[:1],), "dynamic_shapes": [{0: "batch"}]}
    files = {"float32": (folder / "float32.onnx", "")}
    exporter.export(model, f=files["float32"][0], verify=False, **options)
    plain = folder / "plain.onnx"
    torch.onnx.export(model, (images[:2],), plain, dynamic_shapes=[{0: "batch"}], external_data=False, verbose=False)
    quant_pre_process(plain, plain, skip_symbolic_shape=True)
    best = {"per_channel": True, "activation_type": QuantType.QUInt8}
    for place, (name, settings) in enumerate({"quantize_static": {}, "the same, per channel and uint8": best}.items()):
        files[name] = folder / f"peer{place}.onnx", "all"
        quantize_static(plain, files[name][0], _Reader(images), **settings)
    options |= {"quantize": "int8", "calibration": images.split(_BATCH)}
    for budget in (None, *budgets):
        path = folder / f"{budget}.onnx"
        report = exporter.export(model, f=path, target=target, max_loss=budget, **options).report.quantization
        assert report is not None
        files[f"max_loss={budget}"] = path, f"{report.widths[8]} of {report.widths[8] + len(report.kept)}"
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budgets", type=float, nargs="*", default=[5e-5, 1e-5], help="beside the default")
    parser.add_argument("--target", choices=["cpu", "portable"], default="cpu")
    parser.add_argument("--crops", type=int, default=400)
    options = parser.parse_args()
    images = crops(options.crops, seed=1).numpy()
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(Path(folder), options.budgets, options.target)
        sizes = {name: path.stat().st_size / 1e6 for name, (path, _) in files.items()}
        sessions = {name: start(path, 1) for name, (path, _) in files.items()}
    logits, times = {name: list[np.ndarray]() for name in files}, {name: list[float]() for name in files}
    for image in images:
        for name, session in sessions.items():
            started = time.thread_time()
            logits[name].append(session.run(None, {"x": image[None]})[0][0])
            times[name].append(time.thread_time() - started)
    found = {name: torch.from_numpy(np.stack(rows)).double() for name, rows in logits.items()}
    rows = [
        [
            name,
            files[name][1],
            f"{(got.argmax(1) == found['float32'].argmax(1)).double().mean():.1%}",
            f"{abs(1 - torch.cosine_similarity(got, found['float32']).mean()):.1e}",
            f"{sizes[name]:.1f}",
            f"{statistics.median(times[name]) * 1e3:.1f}",
        ]
        for name, got in found.items()
    ]
    print_table(["file", "layers in int8", "agreement", "1 - cosine", "MB", "ms"], rows)


if __name__ == "__main__":
    main()
