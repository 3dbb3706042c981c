"""Complex numbers, Fourier transforms, and cutting a signal into frames."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid.errors import ArgumentError
from jaxfluid.functional._arrays import array, is_float, operands, widened
from jaxfluid.functional._spatial import is_static

# The scaling under which the opposite direction scales as much.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_MOST_AXES = 3  # of one transform in XLA


def complex_of(real: ArrayLike, imag: ArrayLike) -> jax.Array:
    """The complex numbers with these parts, which broadcast."""
    return jax.lax.complex(*jnp.broadcast_arrays(*map(widened, operands(real, imag))))


def as_complex(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The complex numbers whose two parts lie along the last axis of `x`."""
    if (x := array(x)).shape[-1:] != (2,):
        raise ArgumentError(f"The last axis must hold two parts, but the shape is {x.shape}.")
    return complex_of(x[..., 0], x[..., 1])


def as_real(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The real and imaginary parts of `x`, along a new last axis."""
    return jnp.stack([(x := array(x)).real, x.imag], -1)


def angle(x: ArrayLike, *, name: str | None = None) -> jax.Array:
    """The phase, from -pi to pi. At zero it has no gradient."""
    if not jnp.iscomplexobj(x := array(x)):
        x = jax.lax.stop_gradient(x if is_float(x) else widened(x))
        return jnp.where(jnp.isnan(x), x, jnp.where(x < 0, np.pi, 0))
    slope = jnp.angle(jnp.where(x == 0, 1, x))
    return jnp.where(x == 0, jnp.angle(jax.lax.stop_gradient(x)), slope)


def fft_c2c(x: jax.Array, axes: Sequence[int], normalization: str, forward: bool) -> jax.Array:
    """The discrete Fourier transform along `axes`, or its inverse."""
    transform = jnp.fft.fftn if forward else jnp.fft.ifftn
    for first in range(0, len(axes), _MOST_AXES):
        x = transform(x, axes=axes[first : first + _MOST_AXES], norm=normalization)
    return x


def fft_r2c(
    x: jax.Array, axes: Sequence[int], normalization: str, forward: bool, onesided: bool
) -> jax.Array:
    """`fft_c2c` of real numbers. If `onesided`, the last of `axes` lacks its mirrored half."""
    if not onesided:
        return fft_c2c(widened(x), axes, normalization, forward)
    norm = normalization if forward else OPPOSITE_NORM[normalization]
    half = jnp.fft.rfft(widened(x), axis=axes[-1], norm=norm)
    return fft_c2c(half if forward else half.conj(), axes[:-1], normalization, forward)


def fft_c2r(
    x: jax.Array, axes: Sequence[int], normalization: str, forward: bool, last_dim_size: int = 0
) -> jax.Array:
    """The real transform of a half spectrum. The last of `axes` gets `last_dim_size`, unless 0."""
    x, axis = fft_c2c(x, axes[:-1], normalization, forward), axes[-1] % x.ndim
    size = last_dim_size or 2 * (x.shape[axis] - 1)
    # A frequency that is its own mirror is real. cuFFT does not always pass over the other part.
    place = jax.lax.broadcasted_iota(np.int32, x.shape, axis)
    x = jnp.where((place == 0) | (2 * place == size), x.real, x.conj() if forward else x)
    return jnp.fft.irfft(x, size, axis, OPPOSITE_NORM[normalization] if forward else normalization)


def _check_hops(hop_length: int, axis: int) -> None:
    if axis not in (0, -1):
        raise ArgumentError(f"The signal runs along axis 0 or -1, not {axis}.")
    if hop_length < 1:
        raise ArgumentError(f"hop_length must be at least 1, not {hop_length}.")


def frame(
    x: ArrayLike, frame_length: int, hop_length: int, axis: int = -1, *, name: str | None = None
) -> jax.Array:
    """The windows of `frame_length` samples that start every `hop_length`.

    `[..., time]` gives `[..., frame_length, frames]`. With `axis=0`, `[time, ...]` gives
    `[frames, frame_length, ...]`.

    Example:
        >>> F.frame(np.arange(6), 3, 2, axis=0).tolist()
        [[0, 1, 2], [2, 3, 4]]
    """
    _check_hops(hop_length, axis)
    x = jnp.moveaxis(array(x), axis, -1)
    *batch, length = x.shape
    if frame_length < 1 or (is_static([length]) and frame_length > length):
        raise ArgumentError(
            f"Cannot cut frames of {frame_length} from a signal of {length} samples."
        )
    starts = hop_length * jnp.arange((length - frame_length) // hop_length + 1)
    numbers = jax.lax.GatherDimensionNumbers((*range(len(batch)), x.ndim), (), (len(batch),))
    frames = jax.lax.gather(x, starts[:, None], numbers, (*batch, frame_length), mode="clip")
    return frames.mT if axis == -1 else jnp.moveaxis(frames, (-2, -1), (0, 1))


def overlap_add(
    x: ArrayLike, hop_length: int, axis: int = -1, *, name: str | None = None
) -> jax.Array:
    """The signal that is the sum of the frames `x`, laid out as `frame` gives them."""
    _check_hops(hop_length, axis)
    if (x := array(x)).ndim < 2:
        raise ArgumentError(f"Frames need two axes, but the shape is {x.shape}.")
    frames = x.mT if axis == -1 else jnp.moveaxis(x, (0, 1), (-2, -1))
    *batch, count, frame_length = frames.shape
    silence = jnp.zeros((*batch, (count - 1) * hop_length + frame_length), x.dtype)
    numbers = jax.lax.ScatterDimensionNumbers((*range(len(batch)), x.ndim - 1), (), (len(batch),))
    starts = hop_length * jnp.arange(count)
    return jnp.moveaxis(jax.lax.scatter_add(silence, starts[:, None], frames, numbers), -1, axis)


def frame_spectra(
    x: jax.Array, window: jax.Array, n_fft: int, hop_length: int, normalized: bool, onesided: bool
) -> jax.Array:
    """The short-time transform of `[batch, time]`, as `[batch, frequencies, frames]`."""
    frames = jnp.multiply(*operands(frame(x, n_fft, hop_length).mT, window))
    return fft_r2c(frames, [-1], "ortho" if normalized else "backward", True, onesided).mT
