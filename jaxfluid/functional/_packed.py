"""Packed sequences (Paddle's LoD): where each row belongs, and a recurrence over them.

The rows of all sequences lie end to end in one array, and `lengths` has each one's number of rows.
Spare rows may follow the last sequence, so that compiled code sees few distinct shapes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfluid import _faults
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.functional._arrays import array, chosen_precision

Arrays = tuple[jax.Array, ...]
# (weights, the states before, the inputs) to the new states, for any number of rows at once.
Step = Callable[[Any, Arrays, Arrays], Arrays]
_ACCELERATOR_BLOCK = 512


class Segments(NamedTuple):
    """How the rows of an array divide into sequences.

    Attributes:
        lengths, starts: for each sequence, its number of rows and the first of them.
        sequence, position: for each row, its sequence and its place in that.
        real: for each row, false if it is spare. The two above then mean nothing.
    """

    lengths: jax.Array
    starts: jax.Array
    sequence: jax.Array
    position: jax.Array
    real: jax.Array

    @property
    def ids(self) -> jax.Array:
        """Each row's sequence, or one past the last for a spare row, which scatters drop."""
        return jnp.where(self.real, self.sequence, self.lengths.shape[0])

    @property
    def remaining(self) -> jax.Array:
        """For each row, how many follow it in its sequence."""
        return rows_at(self.lengths, self.sequence) - 1 - self.position


def checked_lengths(lengths: ArrayLike, name: str = "lengths") -> jax.Array:
    """`lengths`, `[sequences]` or `[sequences, 1]`, as an int32 vector with nothing negative."""
    lengths = array(lengths)
    if lengths.size and lengths.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} must hold integers, but the dtype is {lengths.dtype}.")
    if lengths.ndim == 0 or lengths.shape[1:] not in ((), (1,)):
        raise ArgumentError(f"{name} must have one number for each sequence, not {lengths.shape}.")
    _faults.check(lengths < 0, f"{name} holds the negative number {{}}.", lengths)
    return lengths.reshape(lengths.shape[0]).astype(jnp.int32)


def segments(lengths: ArrayLike, rows: int) -> Segments:
    """Sequences end to end in an array of `rows` rows."""
    lengths = checked_lengths(lengths)
    total = lengths.sum(dtype=jnp.int32)
    message = f"The lengths add up to {{}}, but there are only {rows} rows."
    return end_to_end(jnp.where(_faults.check(total > rows, message, total), 0, lengths), rows)


@functools.partial(jax.jit, static_argnums=1)
def end_to_end(lengths: jax.Array, rows: int) -> Segments:
    """`segments`, for int32 lengths that are known to fit."""
    index, starts = jnp.arange(rows, dtype=jnp.int32), jnp.cumsum(lengths) - lengths
    sequence = jnp.zeros(rows, jnp.int32)
    if lengths.shape[0] != 1:
        sequence = jnp.cumsum(sequence.at[starts[1:]].add(1, mode="drop"))
    real = index < lengths.sum(dtype=jnp.int32)
    return Segments(lengths, starts, sequence, index - rows_at(starts, sequence), real)


def padded_segments(lengths: ArrayLike, batch: int, steps: int) -> Segments:
    """Sequences in a `[batch, steps]` array that has been flattened."""
    lengths = checked_lengths(lengths)
    if lengths.shape != (batch,):
        raise ArgumentError(f"There are {batch} sequences, but {lengths.shape[0]} lengths.")
    message = f"A sequence has the length {{}}, but there are only {steps} steps."
    lengths = jnp.where(_faults.check(lengths > steps, message, lengths), 0, lengths)
    sequence, position = (lax.broadcasted_iota(jnp.int32, (batch, steps), a) for a in (0, 1))
    starts, real = jnp.arange(batch, dtype=jnp.int32) * steps, position < lengths[:, None]
    return Segments(lengths, starts, sequence.ravel(), position.ravel(), real.ravel())


def rows_at(x: jax.Array, index: jax.Array, keep: jax.Array | None = None) -> jax.Array:
    """`x[index]`, with zeros where `keep` is false. An index out of range reads the nearest row."""
    if x.shape[0] == 0:
        return jnp.zeros(index.shape + x.shape[1:], x.dtype)
    rows = jnp.take(x, index, axis=0, mode="clip")
    return rows if keep is None else where_rows(keep, rows)


def where_rows(keep: jax.Array, x: jax.Array, other: ArrayLike = 0) -> jax.Array:
    """`x`, with `other` in the rows for which `keep` is false."""
    keep = lax.broadcast_in_dim(keep, x.shape, range(keep.ndim))
    return lax.select(keep, x, jnp.broadcast_to(jnp.asarray(other, x.dtype), x.shape))


def with_rows(x: jax.Array, rows: int) -> jax.Array:
    """`x`, cut or filled with zeros to `rows` rows."""
    edges = [(0, rows - x.shape[0], 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return x if x.shape[0] == rows else lax.pad(x, jnp.zeros((), x.dtype), edges)


def packed_scan(
    step: Step, weights: Any, first: Arrays, inputs: Arrays, parts: Segments, reverse: bool = False
) -> Arrays:
    """Runs `step` along every sequence, and gives the states after each row; zeros in spare rows.

    `first` has a row for each sequence. The time taken follows the real rows, for the gradient too,
    which exists in reverse mode only.
    """
    rows = parts.real.shape[0]
    if rows == 0 or parts.lengths.shape[0] == 0:
        return tuple(jnp.zeros((rows, *state.shape[1:]), state.dtype) for state in first)
    return _scan(step, chosen_precision(), weights, first, inputs, _schedule(parts, reverse))


class _Schedule(NamedTuple):
    """The order of the work: by time, and within one time by falling length of the sequence.

    The sequences that are still running at any time are then the first ones, so a block of states
    and the block before it are each one slice of a table. That table starts with the first states.

    Attributes:
        order, rank: the sequences by falling length, and each sequence's place in that.
        origins, direction: for each of `order` the row where it begins, and 1 or -1.
        offsets: where each time begins in the table, from the time -1.
        place, before: for each row, where the table has its state and the one before.
    """

    order: jax.Array
    rank: jax.Array
    origins: jax.Array
    direction: jax.Array
    longest: jax.Array
    offsets: jax.Array
    place: jax.Array
    before: jax.Array
    real: jax.Array


@functools.partial(jax.jit, static_argnums=1)
def _schedule(parts: Segments, reverse: bool) -> _Schedule:
    lengths, count, rows = parts.lengths, parts.lengths.shape[0], parts.real.shape[0]
    if count == 1:
        order = rank = jnp.zeros(1, jnp.int32)
        offsets = jnp.arange(rows + 2, dtype=jnp.int32)
    else:
        order = jnp.argsort(-lengths).astype(jnp.int32)
        rank = jnp.zeros_like(order).at[order].set(jnp.arange(count, dtype=jnp.int32))
        ended = jnp.cumsum(jnp.zeros(rows + 1, jnp.int32).at[lengths + 1].add(1, mode="drop"))
        offsets = jnp.pad(jnp.cumsum(count - ended), (1, 0))
    origins = rows_at(parts.starts + lengths - 1 if reverse else parts.starts, order)
    time, own = parts.remaining if reverse else parts.position, rows_at(rank, parts.sequence)
    place, before = rows_at(offsets, time + 1) + own, rows_at(offsets, time) + own
    direction = jnp.int32(-1 if reverse else 1)
    return _Schedule(
        order, rank, origins, direction, lengths.max(), offsets, place, before, parts.real
    )


def _in_blocks(loop: Callable[..., Arrays], sequences: int) -> Arrays:
    """`loop(block)`, with as many sequences to a step as suits the device.

    A CPU pays for the rows of a block that have ended, and an accelerator for each step.
    """
    on_cpu = min(sequences, 8 if sequences <= 64 else 32)
    elsewhere = min(sequences, _ACCELERATOR_BLOCK)
    if on_cpu == elsewhere:
        return loop(on_cpu)
    return lax.platform_dependent(cpu=lambda: loop(on_cpu), default=lambda: loop(elsewhere))


def _slices(arrays: Arrays, start: jax.Array, block: int) -> Arrays:
    return tuple(
        lax.dynamic_slice_in_dim(x, start, block, allow_negative_indices=False) for x in arrays
    )


def _written(tables: Arrays, blocks: Arrays, start: jax.Array) -> Arrays:
    return tuple(
        lax.dynamic_update_slice_in_dim(table, new, start, 0, allow_negative_indices=False)
        for table, new in zip(tables, blocks, strict=True)
    )


def _block_of(
    inputs: Arrays, plan: _Schedule, time: jax.Array, lane: jax.Array, block: int
) -> tuple[Arrays, jax.Array, jax.Array, jax.Array]:
    """A block's inputs, the places of its old and new states, and how many run at its time."""
    count = plan.order.shape[0]
    (origins,) = _slices((with_rows(plan.origins, count + block),), lane, block)
    before, here, after = (time, time + 1, time + 2)
    if count > 1:
        before, here, after = _slices((plan.offsets,), time, 3)[0]
    own = tuple(rows_at(x, origins + plan.direction * time) for x in inputs)
    return own, before + lane, here + lane, after - here


def _tables(step: Step, weights: Any, first: Arrays, inputs: Arrays, plan: _Schedule) -> Arrays:
    count, rows = plan.order.shape[0], plan.real.shape[0]

    def loop(block: int) -> Arrays:
        def advance(carry: tuple[jax.Array, jax.Array, Arrays]) -> Any:
            time, lane, tables = carry
            own, before, here, running = _block_of(inputs, plan, time, lane, block)
            # Rows of the block past `running` are rubbish, which later blocks write over.
            tables = _written(tables, step(weights, _slices(tables, before, block), own), here)
            if block == count:
                return time + 1, lane, tables
            is_last = lane + block >= running
            return time + is_last, jnp.where(is_last, 0, lane + block), tables

        start = jnp.int32(0), jnp.int32(0), tables
        return lax.while_loop(lambda carry: carry[0] < plan.longest, advance, start)[2]

    size = count + rows + min(count, _ACCELERATOR_BLOCK)
    tables = tuple(with_rows(rows_at(state, plan.order), size) for state in first)
    return _in_blocks(loop, count)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(step: Step, precision: str | None, *args: Any) -> Arrays:
    return _scan_forward(step, precision, *args)[0]


def _scan_forward(step: Step, precision: str | None, *args: Any) -> tuple[Arrays, Any]:
    weights, _, inputs, plan = args
    # JAX may trace a derivative after the caller's choice of precision has ended.
    with jax.default_matmul_precision(precision):
        tables = _tables(step, *args)
    states = tuple(rows_at(table, plan.place, plan.real) for table in tables)
    return states, (weights, inputs, plan, tables)


def _scan_backward(step: Step, precision: str | None, saved: Any, slopes: Arrays) -> Any:
    """A loop backwards in time finds the gradient of every state.

    Those of the weights and inputs then come from one step over all rows, as large products.
    """
    weights, inputs, plan, tables = saved
    count, size = plan.order.shape[0], tables[0].shape[0]

    def loop(block: int) -> Arrays:
        def retreat(carry: tuple[jax.Array, jax.Array, Arrays]) -> Any:
            time, lane, totals = carry
            own, before, here, running = _block_of(inputs, plan, time, lane, block)
            _, back = jax.vjp(lambda old: step(weights, old, own), _slices(tables, before, block))
            (passed,) = back(_slices(totals, here, block))
            real = lane + jnp.arange(block) < running
            pairs = zip(_slices(totals, before, block), passed, strict=True)
            totals = _written(totals, tuple(a + where_rows(real, b) for a, b in pairs), before)
            is_last = lane + block >= running
            return time - is_last, jnp.where(is_last, 0, lane + block), totals

        start = plan.longest - 1, jnp.int32(0), direct
        return lax.while_loop(lambda carry: carry[0] >= 0, retreat, start)[2]

    rows = jnp.arange(plan.real.shape[0], dtype=jnp.int32)
    places = jnp.where(plan.real, plan.place, size)
    source = jnp.full(size, -1, jnp.int32).at[places].set(rows, mode="drop")
    direct = tuple(rows_at(slope, source, source >= 0) for slope in slopes)
    with jax.default_matmul_precision(precision):
        totals = _in_blocks(loop, count)
        old = tuple(rows_at(table, plan.before, plan.real) for table in tables)

        def all_rows(weights: Any, inputs: Arrays) -> Arrays:
            return step(weights, old, tuple(where_rows(plan.real, x) for x in inputs))

        _, back = jax.vjp(all_rows, weights, inputs)
        d_weights, d_inputs = back(tuple(rows_at(t, plan.place, plan.real) for t in totals))
    return d_weights, tuple(rows_at(total, plan.rank) for total in totals), d_inputs, None


_scan.defvjp(_scan_forward, _scan_backward)
