"""Reading the sound or the picture that an encoder takes."""

from __future__ import annotations

import wave
from typing import Any

import numpy as np

from exporter.errors import InvalidInputError, ModelFileError


def audio_inputs(path: str, extractor: Any) -> Any:
    samples = read_wav(path, extractor.sampling_rate)
    if len(samples) > (most := getattr(extractor, "n_samples", len(samples))):
        seconds, limit = (count / extractor.sampling_rate for count in (len(samples), most))
        raise InvalidInputError(f"{path} lasts {seconds:.1f} s, and the model hears {limit:g} s at a time; split it")
    return extractor([samples], sampling_rate=extractor.sampling_rate, return_tensors="pt")


def image_inputs(path: str, processor: Any) -> Any:
    from PIL import Image

    try:
        with Image.open(path) as image:
            pixels = image.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ModelFileError(f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}") from error
    return processor([pixels], return_tensors="pt")


def read_wav(path: str, rate: int) -> np.ndarray:
    """Mono samples between -1 and 1, at the given rate."""
    try:
        with wave.open(path) as file:
            form, content = file.getparams(), file.readframes(file.getnframes())
    except (OSError, EOFError, wave.Error) as error:
        cause = getattr(error, "strerror", None) or str(error) or "it is empty or truncated"
        raise ModelFileError(f"cannot read {path} as a PCM .wav file: {cause}") from error
    frames = len(content) // (form.sampwidth * form.nchannels)
    if not form.framerate or frames * rate < form.framerate:
        raise ModelFileError(f"{path} holds no sound")
    digits = np.frombuffer(content, np.uint8, frames * form.nchannels * form.sampwidth)
    digits = digits.reshape(frames, form.nchannels, form.sampwidth)
    fractions = digits @ 256.0 ** np.arange(-form.sampwidth, 0)
    signed = 2 * fractions - 1 if form.sampwidth == 1 else 2 * (fractions - (fractions >= 0.5))  # 8 bits are unsigned
    samples = signed.mean(1)
    if form.framerate != rate:
        length = frames * rate // form.framerate
        samples = np.fft.irfft(np.fft.rfft(samples), length) * (length / frames)
    return samples.astype(np.float32)
