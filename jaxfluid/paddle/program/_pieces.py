"""Running a program in pieces, where the data decides its shapes.

A piece is a compiled call of the program's layer. It starts from a `Start` or a `Paused`, and goes
on until a step is `Stuck`. The host then reads what that step needs, and calls the next piece. A
size is rounded up to a bucket where the step allows it, so that many inputs share one piece.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxfluid import _compat, _pytrees
from jaxfluid.errors import CaptureError, JaxfluidError, LoopBoundError
from jaxfluid.nn import StateDict
from jaxfluid.paddle import _wide
from jaxfluid.paddle._lod import LoDTensor
from jaxfluid.paddle._padded import Padded, bucket, resized
from jaxfluid.paddle.program._apply import Policy
from jaxfluid.paddle.program._buckets import Start
from jaxfluid.paddle.program._dynamic import GUESS
from jaxfluid.paddle.program._feeds import with_spare_rows
from jaxfluid.paddle.program._frozen import Frozen, describe_host, freeze, renumbered, thaw
from jaxfluid.paddle.program._run import Run
from jaxfluid.paddle.program._sizes import Bounded, Sizes, Stuck

Piece = Callable[[StateDict, Any], tuple[Any, StateDict]]
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class _Question:
    """A `Stuck`, with only the symbols that are still in use."""

    variables: tuple[str, ...]
    exact: tuple[str, ...]
    bounded: tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Paused:
    """A run between two pieces. One ends with a `question`, and the next gets the answers.

    Attributes:
        asked: for each variable in the question, a `Padded` of its words, or a list of them.
        facts: the value of each of those variables.
        exact: the value of each symbol that the question needs exactly.
    """

    frozen: Frozen
    asked: list[Any]
    path: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    policy: Policy = dataclasses.field(metadata=_STATIC)
    question: _Question | None = dataclasses.field(default=None, metadata=_STATIC)
    facts: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), metadata=_STATIC)
    exact: tuple[tuple[str, int], ...] = dataclasses.field(default=(), metadata=_STATIC)

    def resume(self, run: Run) -> None:
        values, sizes = thaw(self.frozen, dict(self.exact))
        run.values.update(values)
        run.sizes.update(sizes)
        for name, value in thaw(Frozen([], self.facts, ()), {})[0].items():
            # A float stays traced for the other ops, which may need its gradient.
            is_float = any(x.dtype.kind not in "biu" for x in jax.tree.leaves(value))
            (run.facts if is_float else run.values)[name] = value


def pause(run: Run, stuck: Stuck, changed: Sequence[str]) -> Paused:
    """`changed` are the stored variables that have new values."""
    kept = {*stuck.live, *changed}
    live = {name: x for name, x in run.values.items() if name in kept or name[0] == "@"}
    live, names = renumbered(live)
    frozen = freeze(live, Sizes({new: run.sizes[name] for name, new in names.items()}))
    variables = (*stuck.variables, *sorted(run.facts))

    def words(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(words, value))
        value = Bounded.of(run.sizes.lowered(value))
        sizes = tuple(map(run.sizes.value, value.shape))
        return Padded(jax.lax.stop_gradient(value.words), sizes)

    symbols = (
        tuple(sorted(names[n] for n in own if n in names)) for own in (stuck.exact, stuck.bounded)
    )
    asked = [words(run.values[name]) for name in variables]
    return Paused(frozen, asked, stuck.path, run.policy, _Question(variables, *symbols))


def run_in_pieces(
    piece: Piece,
    buffers: StateDict,
    feeds: list[Any],
    start: Start,
    varies: bool,
    needs_gradient: bool,
) -> tuple[Any, StateDict]:
    """The outputs in their true shapes, and the buffers.

    After an error the run starts again with fewer assumptions about its sizes. The last attempt
    makes none, so its error is the program's own, and shows the true shapes.
    """
    policy = Policy(may_cut=True, needs_gradient=needs_gradient)
    for may_guess in (True, False):
        try:
            policy = dataclasses.replace(policy, may_guess=may_guess)
            return _run(piece, buffers, dataclasses.replace(start, policy=policy), feeds)
        except LoopBoundError:
            raise
        except JaxfluidError as error:
            if not (varies or isinstance(error, CaptureError)):
                raise
            if GUESS not in str(error):
                break
    exact = Start(feeds, policy=dataclasses.replace(policy, may_guess=False, is_exact=True))
    return _run(piece, buffers, exact, feeds)


def _run(piece: Piece, buffers: StateDict, start: Start, feeds: list[Any]) -> tuple[Any, StateDict]:
    result, buffers = piece(buffers, start)
    while isinstance(result, Paused):
        result, buffers = piece(buffers, _answered(result))
    spare = [feed for feed in feeds if isinstance(feed, LoDTensor) and feed.is_bucketed]

    def exact(output: Any) -> Any:
        if not isinstance(output, Padded):
            return output
        if (data := resized(output.data, _shape(output))) is not output.data:
            data = data if isinstance(data, jax.Array) else _beside(data, output.data)
        if not output.lod:
            return data
        lod = [np.asarray(level.data)[: _shape(level)[0]] for level in output.lod]
        data = with_spare_rows(data, spare) if spare else data
        return LoDTensor.tree_unflatten(bool(spare), (data, lod))

    return _pytrees.tree_map(exact, result, is_leaf=lambda x: isinstance(x, Padded)), buffers


def _beside(array: np.ndarray, like: jax.Array) -> jax.Array:
    return _compat.put_beside(array, like) if len(like.devices()) == 1 else jax.device_put(array)


def _shape(padded: Padded) -> tuple[int, ...]:
    return tuple(int(np.asarray(size)) for size in padded.sizes)


def _answered(paused: Paused) -> Paused:
    question, frozen = paused.question, paused.frozen
    assert question is not None
    values = {name: x for (name, *_), x in zip(frozen.symbols, frozen.arrays, strict=False)}
    sizes = {name: int(np.asarray(values[name])) for name in (*question.exact, *question.bounded)}
    # Sizes with one bound, such as the levels of a pyramid, share a bucket, for fewer mixes.
    largest: dict[object, int] = collections.defaultdict(int)
    for name, bound, *_ in frozen.symbols:
        if name in question.bounded:
            largest[bound or name] = max(largest[bound or name], bucket(sizes[name]))
    symbols = tuple(
        (name, min(largest[bound or name], bound or np.inf), False, bound is None)
        if name in question.bounded
        else (name, bound, *rest)
        for name, bound, *rest in frozen.symbols
    )
    return Paused(
        Frozen(frozen.arrays, frozen.variables, symbols),  # type: ignore[arg-type]
        [],
        paused.path,
        paused.policy,
        facts=tuple(zip(question.variables, map(_read, paused.asked), strict=True)),
        exact=tuple((name, sizes[name]) for name in question.exact),
    )


def _read(asked: Any) -> Any:
    if isinstance(asked, list):
        return tuple(map(_read, asked))
    words = [resized(np.asarray(word), _shape(asked)) for word in asked.data]
    return describe_host(_wide.host_from_words(*words) if len(words) > 1 else words[0])
