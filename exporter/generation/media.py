"""Reading the sound or the picture that an encoder takes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np

from exporter.errors import ModelFileError
from exporter.generation.request import File
from exporter.hub.sources.resolving import require_hub_extra

if TYPE_CHECKING:
    from PIL import Image


def read_audio(path: File, rate: int) -> np.ndarray:
    """Mono samples between -1 and 1, at the given rate."""
    for package in ("soundfile", "soxr"):
        require_hub_extra("reading audio", package)
    import soundfile
    import soxr

    try:
        with open(path, "rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", error)
        raise ModelFileError(f"cannot read {os.fspath(path)} as WAV, FLAC, MP3 or Ogg audio: {cause}") from error
    samples = channels.mean(1) if own_rate == rate else soxr.resample(channels.mean(1), own_rate, rate)
    if not len(samples):
        raise ModelFileError(f"{os.fspath(path)} holds no sound")
    return samples


def read_image(path: File) -> Image.Image:
    """As a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
                raise OSError("its pixels have 32 bits, and no known range; save it with 8 or 16")
            upright = _in_8_bits(ImageOps.exif_transpose(image)).convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelFileError(f"cannot read {os.fspath(path)} as an image: {cause}") from error
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey at 255, which is nearly black."""
    from PIL import Image

    if not image.mode.startswith("I"):
        return image
    grey = np.asarray(image)
    alpha = np.where(grey == image.info.get("transparency", -1), 0, 255)
    return Image.fromarray(np.stack([np.rint(grey / 257), alpha], -1).astype(np.uint8))
