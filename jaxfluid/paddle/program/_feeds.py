"""The inputs and outputs of a Paddle program: checked, packed, and in 64 bits where need be."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.export import InputSpec, conform
from jaxfluid.paddle import _wide
from jaxfluid.paddle._lod import LoDTensor
from jaxfluid.paddle._padded import Padded, resized
from jaxfluid.paddle._values import on_device
from jaxfluid.paddle.program._dynamic import as_padded
from jaxfluid.paddle.program._sizes import Bounded, Sizes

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


def read_feed(
    feed: Any,
    spec: InputSpec,
    named: dict[str, tuple[int, str]],
    sizes: Sizes,
    true: Mapping[int, Any],
) -> Any:
    """`feed` as the value of the input `spec`. `named` collects the named sizes of one call.

    `true` has the size of each axis that is padded, or the number of its sequences.
    """
    if isinstance(feed, Padded):
        return _read_padded(feed, spec, sizes)
    if not isinstance(feed, LoDTensor):
        value = _read_array(feed, spec, named)
        shape = tuple(true.get(axis, size) for axis, size in enumerate(value.shape))
        return sizes.fitted(Bounded.of(value), shape).simplest() if true else value
    data = feed.data
    if data.ndim + 1 == len(spec.shape) and spec.shape[-1] == 1:  # as Fluid declares ids
        is_wide = isinstance(data, WideInput)
        data = WideInput([w[..., None] for w in data.words]) if is_wide else data[..., None]
    data = _read_array(data, InputSpec([None, *spec.shape[1:]], spec.dtype, spec.name), named)
    lod, count = [], true.get(0, len(feed.lod[0]))
    for lengths, room in zip(feed.lod, (*map(len, feed.lod[1:]), data.shape[0]), strict=True):
        total = (np if isinstance(lengths, np.ndarray) else jnp).sum(lengths)
        _faults.check(
            (lengths < 0).any() | (total > room if feed.is_bucketed else total != room),
            f"The lengths of the input {spec.name!r} add up to {{}}, for {room} items.",
            total,
        )
        lod.append(_with_rows(jnp.asarray(lengths, np.int32), count, sizes))
        count = sizes.new(total, room) if feed.is_bucketed else room
    return dataclasses.replace(_with_rows(data, count, sizes), lod=tuple(lod))


def _read_padded(feed: Padded, spec: InputSpec, sizes: Sizes) -> Any:
    """Another program's output."""
    pairs = zip(feed.sizes, spec.shape, strict=False)
    wanted = [wanted if isinstance(size, int) else None for size, wanted in pairs]
    wanted += spec.shape[len(wanted) :]
    data = _read_array(feed.data, InputSpec(wanted, spec.dtype, spec.name), {})
    shape = tuple(map(sizes.new, feed.sizes, data.shape))
    lengths = InputSpec([None], np.int32, spec.name)
    lod = tuple(Bounded.of(_read_padded(level, lengths, sizes)) for level in feed.lod)
    return dataclasses.replace(sizes.fitted(Bounded.of(data), shape), lod=lod).simplest()


def _with_rows(value: Any, count: Any, sizes: Sizes) -> Bounded:
    return sizes.fitted(Bounded.of(value), (count, *value.shape[1:]))


def _read_array(feed: Any, spec: InputSpec, named: dict[str, tuple[int, str]]) -> Any:
    what = f"The input {spec.name!r}"
    if isinstance(feed, WideInput):
        feed = _wide.from_words(*map(jnp.asarray, feed.words))
    elif isinstance(feed, jax.Array) and _wide.is_narrowed(feed.dtype):
        feed = _wide.exactly(lambda x: x, feed)
    narrow = InputSpec(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype))
    if _wide.is_wide(feed) and feed.dtype == spec.dtype:
        conform(feed.narrow, narrow, what, named, is_paddles=True)
        return feed
    array = on_device(feed, what) if _wide.is_wide(feed) else feed
    return conform(array, narrow, what, named, is_paddles=True)


def padded_output(value: Any, name: str, sizes: Sizes) -> Any:
    """An output as an array or, if it has symbolic sizes or sequences, as a `Padded`."""
    if isinstance(value, list):
        return [padded_output(item, name, sizes) for item in value]
    if not isinstance(value, Bounded):
        return on_device(sizes.lowered(value), f"The output {name!r}")
    padded = as_padded(value, sizes)
    return dataclasses.replace(padded, data=on_device(padded.data, f"The output {name!r}"))


def traced_output(output: Any, name: str, feeds: Sequence[Any], may_pad: bool) -> Any:
    """What `padded_output` gave, for a caller who cannot read its sizes."""
    if isinstance(output, list):
        return [traced_output(item, name, feeds, may_pad) for item in output]
    if not isinstance(output, Padded):
        return output
    spare = [x for x in feeds if isinstance(x, LoDTensor) and x.is_bucketed]
    free = (
        output.sizes[1:] + output.lod[0].sizes
        if spare and output.lod
        else jax.tree.leaves([output.sizes, [level.sizes for level in output.lod]])
    )
    if any(isinstance(size, jax.Array) for size in free):
        if may_pad:
            return output
        raise CaptureError(
            f"The shape of the output {name!r} depends on the data, but a traced array needs a "
            "fixed one. Load the program with padded=True, or call it outside jax.jit and jax.vmap."
        )
    data = output.data
    if spare and not isinstance(output.count, jax.Array):  # it ran eagerly, on the real rows
        data = with_spare_rows(data, spare)
    return LoDTensor.tree_unflatten(bool(spare), (data, [level.data for level in output.lod]))


def with_spare_rows(data: Any, feeds: Sequence[LoDTensor]) -> Any:
    """`data` with the spare rows of the first of `feeds` that has as many real ones."""
    lengths = ((feed, feed.lengths) for feed in feeds)
    known = (feed for feed, x in lengths if not isinstance(x, jax.core.Tracer))
    rows = next((x.shape[0] for x in known if np.sum(x.lengths) == len(data)), len(data))
    return jnp.asarray(resized(data, (rows, *data.shape[1:])))
