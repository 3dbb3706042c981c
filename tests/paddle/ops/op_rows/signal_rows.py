"""Complex numbers, Fourier transforms and frames."""

import paddle as P
from kernel import kernel
from paddle import fft, signal
from row import Row, complex_, each, given, positive, real

Z = complex_(2, 3)


def there_and_back(x):
    spectrum = signal.stft(x, 8, 2, 6, normalized=True)
    return spectrum, signal.istft(spectrum * spectrum, 8, 2, 6, normalized=True)


ROWS = {
    "complex_parts": Row(
        lambda z, x: [
            each(P, "real imag conj angle as_real abs", z),
            P.as_complex(x),
            P.complex(x, x[0] * 2),
            P.angle(x),
        ],
        given([[1 + 2j, 0, -1], [-0.5j, -2 - 1j, 3]], "complex64"),
        real(3, 2),
    ),
    "complex_arithmetic": Row(
        lambda z, w, x: [
            (z * w - z / w + z) * 2,
            P.matmul(z, w, transpose_y=True),
            P.stack([z, w]).transpose([2, 0, 1]).sum(1)[1:],
            P.exp(z),
            x.astype("complex64") * z,
        ],
        Z,
        Z,
        real(2, 3),
    ),
    "complex_powers": Row(lambda z: [z**2, z**0.5, z.mean(), P.sqrt(z)], Z, since=3),
    "fourier": Row(
        lambda z, x: [
            fft.fft(z, 5),
            fft.ifftn(z, norm="ortho"),
            fft.fft(x, axis=0, norm="forward"),
            fft.ifft(x),
            fft.rfft2(x),
            fft.ihfft(x, norm="forward"),
            fft.irfft2(z),
            fft.hfft(z, 5, axis=1),
        ],
        complex_(2, 1, 2, 3),
        real(3, 4),
    ),
    "frames": Row(
        lambda x: [
            signal.frame(x, 3, 2),
            signal.frame(x, 2, 1, axis=0),
            signal.frame(x[0, 0], 2, 3, axis=0),
            signal.overlap_add(x, 2),
            signal.overlap_add(x, 1, axis=0),
        ],
        real(3, 2, 6),
    ),
    "stft": Row(there_and_back, real(-2, 12)),
    "stft_kernel": Row(
        lambda x, window: kernel(
            "stft",
            {"X": x, "Window": window},
            "complex64",
            n_fft=4,
            hop_length=3,
            normalized=True,
            onesided=True,
        ),
        real(-2, 11),
        positive(4),
        since=3,
    ),
    "log_mel": Row(
        lambda front_end, x: front_end(x),
        real(-2, -40),
        layers=lambda: [
            P.audio.features.LogMelSpectrogram(8000, n_fft=16, hop_length=6, n_mels=4, top_db=8.0)
        ],
    ),
}
