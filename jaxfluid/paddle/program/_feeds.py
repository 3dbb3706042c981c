"""A program's inputs, and the way in for those that need all their 64 bits."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid.errors import ArgumentError
from jaxfluid.export import InputSpec, conform
from jaxfluid.paddle.program import _wide
from jaxfluid.paddle.program._values import on_device

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_USES = "array jax_array bool int index getitem iter neg abs invert eq ne lt le gt ge"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WideInput:
    """A 64-bit input as 32-bit arrays, which `jax.jit` and sharding leave whole.

    It passes through the caller's code to the program, and any other use of it is an error.
    """

    words: list[jax.Array] | list[np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words[0].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self._refuse()
        raise AttributeError(name)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(
            "An input holds integers that do not fit in 32 bits, which only a Paddle program can "
            "take. Pass it to the program as it is, or turn on jax_enable_x64."
        )


for _name in (*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))):
    setattr(WideInput, f"__{_name}__", WideInput._refuse)


def fed(feed: Any, spec: InputSpec, sizes: dict[str, tuple[int, str]]) -> Any:
    """`feed` as the value of the input `spec`. `sizes` collects the named sizes of one call."""
    what = f"The input {spec.name!r}"
    if isinstance(feed, WideInput):
        feed = _wide.from_words(*map(jnp.asarray, feed.words))
    elif isinstance(feed, jax.Array) and _wide.is_narrowed(feed.dtype):
        feed = _wide.exactly(lambda x: x, feed)
    narrow = InputSpec(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype))
    if not _wide.is_wide(feed):
        return conform(feed, narrow, what, sizes)
    if feed.dtype != spec.dtype:
        return conform(on_device(feed, what), narrow, what, sizes)
    conform(feed.narrow, narrow, what, sizes)
    return feed
