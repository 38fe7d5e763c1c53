import pytest
import torch
from torch import fft

from tests.support import assert_exports, op_counts


def test_a_long_transform_of_awkward_length_is_accurate():
    exported = assert_exports(lambda x: fft.rfft(x, norm="ortho"), torch.randn(16_000), tolerance=1e-5)
    assert op_counts(exported)["DFT"] == 1


@pytest.mark.parametrize("opset", [18, 21])
def test_transforms_at_other_sizes(opset):
    def run(x):
        spectrum = fft.rfft2(x, norm="forward")
        whole = fft.ifft(x, n=6, dim=0), fft.ihfft(x), fft.hfft(spectrum, norm="ortho"), fft.fftshift(fft.fft(x[0]))
        return *whole, fft.irfft2(spectrum, s=x.shape), fft.irfft(spectrum, n=13), fft.irfft(x, n=4)

    more = [(torch.randn(3, 7),), (torch.randn(4, 16),)]
    assert_exports(run, torch.randn(5, 12), dynamic=[[0, 1]], more=more, opset_version=opset)


def test_frequencies():
    assert_exports(
        lambda x: (x + fft.fftfreq(5, 0.1), fft.fftfreq(4), fft.rfftfreq(7, dtype=torch.float64)), torch.ones(5)
    )


@pytest.mark.parametrize(
    ("n_fft", "options"),
    [
        (16, {"hop_length": 4}),
        (15, {"hop_length": 4, "win_length": 10, "normalized": True}),
        (12, {"hop_length": 5, "onesided": False}),
        (1200, {"hop_length": 300}),
    ],
)
def test_stft_and_back_at_other_lengths(n_fft, options):
    def run(x, window):
        spectrum = torch.stft(x, n_fft, window=window, return_complex=True, **options)
        return spectrum / n_fft, torch.istft(spectrum * 1j, n_fft, window=window, **options)

    window = torch.hann_window(options.get("win_length", n_fft))
    more = [(torch.randn(3, 4 * n_fft + 3), window)]
    assert_exports(run, torch.randn(2, 3 * n_fft), window, dynamic=[[0, 1], None], more=more)


def test_stft_and_istft_options():
    def run(x, z):
        window = torch.hamming_window(6)
        spectrum = torch.stft(z, 8, 2, 6, window, pad_mode="constant")
        return (
            torch.stft(x, 8, 3, 6, window, center=False, return_complex=False),
            torch.stft(x, 8, 3, 4, center=False, return_complex=True, align_to_window=True),
            torch.istft(spectrum, 8, 2, 6, window, return_complex=True, length=19),
            torch.istft(spectrum[:5], 8, 3, center=False, length=50),
        )

    assert_exports(run, torch.randn(21), torch.randn(22, dtype=torch.complex64))


def test_an_audio_front_end_stays_on_cuda_and_keeps_the_phase_of_real_bins():
    def run(x):
        spectrum = torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True)
        return spectrum[:, [0, -1]].angle()

    assert "DFT" not in op_counts(assert_exports(run, torch.randn(1, 1600)))
