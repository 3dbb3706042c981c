"""Complex numbers, Fourier transforms and frames."""

import jax.numpy as jnp

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor, bind, unary
from jaxfluid.paddle.ops._table import op

unary("real")(lambda x: jnp.real(x))
unary("imag")(lambda x: jnp.imag(x))
unary("conj")(lambda x: jnp.conj(x))
bind(F.complex_of, "complex(X, Y) -> Out", "complex(real, imag)")
for _name in ("angle", "as_complex", "as_real", "frame", "overlap_add"):
    bind(getattr(F, _name), _name)
for _name in ("fft_c2c", "fft_r2c", "fft_c2r"):
    bind(getattr(F, _name), _name, only={"normalization": F.OPPOSITE_NORM})


@op(pir="stft(x, window)")
def stft(
    x: Tensor, window: Tensor, *, n_fft: int, hop_length: int, normalized: bool, onesided: bool
) -> Tensor:
    return F.frame_spectra(x, window, n_fft, hop_length, normalized, onesided)
