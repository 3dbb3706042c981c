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
from jaxfluid.functional._linalg import linear

Arrays = tuple[jax.Array, ...]
# (weights, the states before, the inputs) to the new states, for any number of rows at once.
Step = Callable[[Any, Arrays, Arrays], Arrays]
_Carry = tuple[jax.Array, jax.Array, Arrays]  # a time, the first sequence of a block, and tables
_LARGEST_BLOCK = 512
_CACHE_BYTES = 2**20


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
    step: Step,
    weights: Any,
    first: Arrays,
    inputs: Arrays,
    parts: Segments,
    reverse: bool = False,
    entering: Arrays = (),
) -> Arrays:
    """Runs `step` along every sequence, and gives the states after each row; zeros in spare rows.

    The time taken follows the real rows, for the gradient too, which exists in reverse mode only.

    Args:
        first: the first states, with a row for each sequence.
        inputs: floats, with the rows of `parts`.
        entering: a matrix, and perhaps a bias, through which the first input passes.
    """
    rows = parts.real.shape[0]
    if rows == 0 or parts.lengths.shape[0] == 0:
        return tuple(jnp.zeros((rows, *state.shape[1:]), state.dtype) for state in first)
    plan = _schedule(parts, reverse)
    return _scan(step, chosen_precision(), weights, first, inputs, entering, plan)


class _Schedule(NamedTuple):
    """The order of the work: by time, and within one time by falling length of the sequence.

    The sequences that are still running at any time are then the first ones, so a block of states
    and the block before it are each one slice of a table. That table starts with the first states,
    and ends with room for a block.

    Attributes:
        order, rank: the sequences by falling length, and each sequence's place in that.
        offsets: where each time begins in the table, from the time -1.
        place, before: for each row, where the table has its state and the one before.
        source: for each place in the table, its row or -1.
    """

    order: jax.Array
    rank: jax.Array
    longest: jax.Array
    offsets: jax.Array
    place: jax.Array
    before: jax.Array
    source: jax.Array
    real: jax.Array

    def block(self, time: jax.Array, lane: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The places of a block's old and new states, and how many sequences run at its time."""
        before, here, after = time, time + 1, time + 2
        if self.order.shape[0] > 1:
            before, here, after = _slices((self.offsets,), time, 3)[0]
        return before + lane, here + lane, after - here

    def by_time(self, arrays: Arrays) -> Arrays:
        return tuple(rows_at(x, self.source, self.source >= 0) for x in arrays)

    def by_row(self, tables: Arrays) -> Arrays:
        return tuple(rows_at(table, self.place, self.real) for table in tables)


@functools.partial(jax.jit, static_argnums=1)
def _schedule(parts: Segments, reverse: bool) -> _Schedule:
    lengths, count, rows = parts.lengths, parts.lengths.shape[0], parts.real.shape[0]
    time = parts.remaining if reverse else parts.position
    if count == 1:
        zero, source = jnp.zeros(1, jnp.int32), jnp.where(parts.real, time, -1)
        source = jnp.pad(source, (1, 0), constant_values=-1)
        return _Schedule(zero, zero, lengths[0], zero, time + 1, time, source, parts.real)
    order = jnp.argsort(-lengths).astype(jnp.int32)
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(count, dtype=jnp.int32))
    ended = jnp.cumsum(jnp.zeros(rows + 1, jnp.int32).at[lengths + 1].add(1, mode="drop"))
    offsets = jnp.pad(jnp.cumsum(count - ended), (1, 0))
    place, before = (rows_at(offsets, t) + rows_at(rank, parts.sequence) for t in (time + 1, time))
    size, index = count + rows + min(count, _LARGEST_BLOCK), jnp.arange(rows, dtype=jnp.int32)
    source = jnp.full(size, -1, jnp.int32)
    source = source.at[jnp.where(parts.real, place, size)].set(index, mode="drop")
    return _Schedule(order, rank, lengths.max(), offsets, place, before, source, parts.real)


def _in_blocks(loop: Callable[[int, bool], Arrays], sequences: int, weights: Any) -> Arrays:
    """`loop(block, is_cpu)`, with as many sequences to a step as suits the device.

    An accelerator pays for each step. A CPU pays for the rows of a block that have ended, and for
    each step only if the weights do not stay in its cache.
    """
    on_cpu = 2 if sequences <= 8 else 4 if sequences <= 64 else 16
    if sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(weights)) > _CACHE_BYTES:
        on_cpu *= 4
    return lax.platform_dependent(
        cpu=lambda: loop(min(sequences, on_cpu), True),
        default=lambda: loop(min(sequences, _LARGEST_BLOCK), False),
    )


def _slices(arrays: Arrays, start: jax.Array, block: int) -> Arrays:
    return tuple(
        lax.dynamic_slice_in_dim(x, start, block, allow_negative_indices=False) for x in arrays
    )


def _written(tables: Arrays, blocks: Arrays, start: jax.Array) -> Arrays:
    return tuple(
        lax.dynamic_update_slice_in_dim(table, new, start, 0, allow_negative_indices=False)
        for table, new in zip(tables, blocks, strict=True)
    )


def _entered(inputs: Arrays, entering: Arrays) -> Arrays:
    return (linear(inputs[0], *entering), *inputs[1:]) if entering else inputs


def _tables(
    step: Step, weights: Any, first: Arrays, inputs: Arrays, entering: Arrays, plan: _Schedule
) -> Arrays:
    """The table of each state."""
    count = plan.order.shape[0]
    chunk = min(max(4 * count, 8), _LARGEST_BLOCK)

    def advance(block: int, given: Arrays, start: ArrayLike, carry: _Carry) -> _Carry:
        time, lane, tables = carry
        before, here, running = plan.block(time, lane)
        new = step(weights, _slices(tables, before, block), _slices(given, here - start, block))
        # Rows of the block past `running` are rubbish, which later blocks write over.
        tables, is_last = _written(tables, new, here), lane + block >= running
        if block == count:
            return time + 1, lane, tables
        return time + is_last, jnp.where(is_last, 0, lane + block), tables

    def goes_on(carry: _Carry) -> jax.Array:
        return carry[0] < plan.longest

    def one_chunk(block: int, source: jax.Array, carry: _Carry) -> _Carry:
        start = plan.block(*carry[:2])[1]
        (rows,) = _slices((source,), start, chunk)
        given = _entered(tuple(rows_at(x, rows) for x in inputs), entering)
        return lax.while_loop(
            lambda carry: goes_on(carry) & (plan.block(*carry[:2])[1] + block <= start + chunk),
            functools.partial(advance, block, given, start),
            carry,
        )

    def loop(block: int, is_cpu: bool) -> Arrays:
        if is_cpu and entering:
            # A chunk's product is as fast as a larger one, stays in cache, and skips spare rows.
            body = functools.partial(one_chunk, block, jnp.pad(plan.source, (0, chunk)))
        else:
            body = functools.partial(advance, block, plan.by_time(_entered(inputs, entering)), 0)
        return lax.while_loop(goes_on, body, (jnp.int32(0), jnp.int32(0), tables))[2]

    tables = tuple(with_rows(rows_at(state, plan.order), plan.source.shape[0]) for state in first)
    return _in_blocks(loop, count, weights)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(step: Step, precision: str | None, *args: Any) -> Arrays:
    return args[-1].by_row(_tables(step, *args))


def _scan_forward(step: Step, precision: str | None, *args: Any) -> tuple[Arrays, Any]:
    weights, first, given, entering, plan = args
    given = tuple(where_rows(plan.real, x) for x in given)
    # JAX may trace a derivative after the caller's choice of precision has ended.
    with jax.default_matmul_precision(precision):
        inputs = _entered(given, entering)
        tables = _tables(step, weights, first, inputs, (), plan)
    return plan.by_row(tables), (weights, given, entering, plan.by_time(inputs), plan, tables)


def _scan_backward(step: Step, precision: str | None, saved: Any, slopes: Arrays) -> Any:
    """A loop backwards in time finds the gradient of every state.

    Those of the weights and inputs then come from one step over all rows, as large products.
    """
    weights, given, entering, inputs, plan, tables = saved

    def loop(block: int, _: bool) -> Arrays:
        def retreat(carry: _Carry) -> _Carry:
            time, lane, totals = carry
            before, here, running = plan.block(time, lane)
            own, old = _slices(inputs, here, block), _slices(tables, before, block)
            (passed,) = jax.vjp(lambda old: step(weights, old, own), old)[1](
                _slices(totals, here, block)
            )
            real = lane + jnp.arange(block) < running
            pairs = zip(_slices(totals, before, block), passed, strict=True)
            totals = _written(totals, tuple(a + where_rows(real, b) for a, b in pairs), before)
            is_last = lane + block >= running
            return time - is_last, jnp.where(is_last, 0, lane + block), totals

        start = plan.longest - 1, jnp.int32(0), plan.by_time(slopes)
        return lax.while_loop(lambda carry: carry[0] >= 0, retreat, start)[2]

    with jax.default_matmul_precision(precision):
        totals, real = _in_blocks(loop, plan.order.shape[0], weights), plan.source >= 0
        old = tuple(rows_at(table, rows_at(plan.before, plan.source), real) for table in tables)
        _, back = jax.vjp(lambda weights, inputs: step(weights, old, inputs), weights, inputs)
        d_weights, d_inputs = back(tuple(where_rows(real, total) for total in totals))
        d_given, d_entering = jax.vjp(_entered, given, entering)[1](plan.by_row(d_inputs))
    d_first = tuple(rows_at(total, plan.rank) for total in totals)
    return d_weights, d_first, d_given, d_entering, None


_scan.defvjp(_scan_forward, _scan_backward)
