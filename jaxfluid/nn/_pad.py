"""Layers that pad the spatial axes.

`padding` is one amount for every side, or two for each axis from the last: left, right, top, ...
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError
from jaxfluid.nn._layer import Spatial


class _Padding(Spatial):
    padding: int | Sequence[int]

    def _pad(self, x: ArrayLike, mode: str, value: float, data_format: str) -> jax.Array:
        kind, sides = type(self).__name__, 2 * self.rank
        if np.shape(self.padding) not in ((), (sides,)):
            raise ArgumentError(f"{kind} takes one amount or {sides}, not {self.padding}.")
        axes = ("L", "HW", "DHW")[self.rank - 1]
        if data_format not in (f"NC{axes}", f"N{axes}C"):
            raise ArgumentError(
                f"The data_format of {kind} must be NC{axes} or N{axes}C, not {data_format!r}."
            )
        if jnp.ndim(x) != self.rank + 2:
            raise ArgumentError(
                f"{kind} takes an input of the form {data_format}, not one of shape {jnp.shape(x)}."
            )
        return F.pad(x, np.broadcast_to(self.padding, sides).tolist(), mode, value, data_format)


class _Pad(_Padding):
    mode: str = "constant"
    value: float = 0.0
    data_format: str = ""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._pad(x, self.mode, self.value, self.data_format)


class _ZeroPad(_Padding):
    data_format: str = ""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._pad(x, "constant", 0.0, self.data_format)


class Pad1D(_Pad, rank=1):
    """Pad `[N, C, L]` by `[left, right]`; see `F.pad`."""

    data_format: str = "NCL"


class Pad2D(_Pad, rank=2):
    """Pad `[N, C, H, W]` by `[left, right, top, bottom]`; see `F.pad`."""

    data_format: str = "NCHW"


class Pad3D(_Pad, rank=3):
    """Pad `[N, C, D, H, W]` by `[left, right, top, bottom, front, back]`; see `F.pad`."""

    data_format: str = "NCDHW"


class ZeroPad1D(_ZeroPad, rank=1):
    """Pad `[N, C, L]` by `[left, right]`, with zeros."""

    data_format: str = "NCL"


class ZeroPad2D(_ZeroPad, rank=2):
    """Pad `[N, C, H, W]` by `[left, right, top, bottom]`, with zeros."""

    data_format: str = "NCHW"


class ZeroPad3D(_ZeroPad, rank=3):
    """Pad `[N, C, D, H, W]` by `[left, right, top, bottom, front, back]`, with zeros."""

    data_format: str = "NCDHW"
