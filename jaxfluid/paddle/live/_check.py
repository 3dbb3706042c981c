"""Comparing a trace with what eager Paddle computes from the example inputs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.jit import loaded_program
from jaxfluid.paddle.live import _paddle
from jaxfluid.paddle.live._snapshot import Snapshot, unchanged, unchanged_values
from jaxfluid.paddle.live._source import Source
from jaxfluid.paddle.live._state import dtype_of, tensors_of, to_numpy, to_paddle
from jaxfluid.paddle.live._trace import explained, is_spec, plain

_ROUNDING = 1e-6  # as a share of an array's largest value


def check_hooks(layer: Any, parameters: Mapping[str, Any]) -> None:
    """Refuses a hook that changes a parameter's gradient. Paddle can run it, but not show it."""
    for key, tensor in parameters.items():
        if _paddle.may_have_hooks(tensor) and _changes_gradient(layer, tensor):
            raise CaptureError(
                f"{key} has a hook that changes its gradient, and Paddle does not show its code. "
                "Remove the hook, and make that change in a PyLayer or in an optax transform."
            )


def _changes_gradient(layer: Any, tensor: Any) -> bool:
    random, sent, seen = np.random.default_rng(0), list[bytes](), list[bytes]()

    def last_hook(gradient: Any) -> None:
        seen.append(to_numpy(gradient).tobytes())
        raise RuntimeError("The gradient must not be stored.")

    handle = tensor.register_hook(last_hook)
    with unchanged(layer) as snapshot, unchanged_values(snapshot):
        for scale in (1e4, -1e4, 1e-4, np.inf, np.nan):
            gradient = (scale * random.uniform(1, 2, tensor.shape)).astype(dtype_of(tensor))
            sent.append(gradient.tobytes())
            with contextlib.suppress(Exception):  # as Paddle has wrapped it
                tensor.clone().backward(to_paddle(gradient))
    handle.remove()
    return seen != sent


def run_examples(source: Source, modes: Sequence[bool], noise: float = 0) -> tuple[bool, PyTree]:
    """The first of `modes` that the examples suit, and the layer's output and buffers in it.

    The inputs and the parameters are first moved by the share `noise`.
    """
    random, failure = np.random.default_rng(0), None

    def moved(x: np.ndarray) -> np.ndarray:
        if not (noise and jnp.issubdtype(x.dtype, jnp.floating)):
            return x
        size = np.abs(x[np.isfinite(x)]).max(initial=0) or 1
        return (x + noise * size * random.uniform(-1, 1, x.shape)).astype(x.dtype)

    for training in modes:
        with unchanged(source.layer):
            source.restore()
            with unchanged_values(Snapshot(source.layer)):
                for key, tensor in tensors_of(source.layer).items():
                    array = (
                        moved(source.arrays[key]) if key in source.trained else source.arrays[key]
                    )
                    if _paddle.has_data(tensor) and to_numpy(tensor).tobytes() != array.tobytes():
                        tensor.set_value(to_paddle(array))
                source.set_mode(training)
                args, named = _examples(source, lambda x: to_paddle(moved(x)))
                try:
                    output = plain(source.layer(*args, **named))
                except Exception as error:  # the user's code may raise anything
                    failure = failure or error
                    continue
                state = source.layer.state_dict()
                buffers = {
                    k: state[k] for k in source.arrays if k not in source.trained and k in state
                }
                return training, _pytrees.tree_map(
                    lambda y: to_numpy(y) if _paddle.is_tensor(y) else y, (output, buffers)
                )
    assert failure is not None
    raise explained(failure, f"{source!r} fails on the example inputs, in Paddle") from failure


def _examples(source: Source, convert: Callable[[np.ndarray], Any]) -> PyTree:
    feeds = {f"input {index}": feed for index, feed in enumerate(source.feeds)}
    return _pytrees.tree_map(
        lambda x: convert(feeds[x.name].astype(x.dtype)) if is_spec(x) else x, source.example.inputs
    )


def compare(model: Callable[[], object], source: Source, training: bool, wanted: PyTree) -> None:
    """Raises if the output or buffers of `model()` differ from `wanted` by more than rounding."""
    params = {key: source.arrays[key] for key in source.arrays if key in source.trained}
    buffers = {key: source.arrays[key] for key in source.arrays if key not in params}
    args, named = _examples(source, lambda x: x)

    def run() -> PyTree:
        program = loaded_program(model(), None)
        return (program.train() if training else program)(params, buffers, *args, **named)

    try:
        with ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace and model
            found = thread.submit(run).result()
    except ArgumentError as error:
        if "has no key" not in str(error):
            raise
        return  # its draws cannot be Paddle's
    if not any(_problems(found, wanted, wanted)):
        return
    # Batch norm of a few equal values, or a choice among equal scores, magnifies any rounding.
    if problem := next(
        _problems(found, wanted, run_examples(source, [training], _ROUNDING)[1]), ""
    ):
        raise CaptureError(
            f"On the example inputs, in {'train' if training else 'eval'} mode, the trace of "
            f"{source!r} {problem}. Its forward may use a value that the trace froze, or do "
            "something else in Paddle's static mode. If rounding has only flipped a choice, as "
            "among equal scores, pass check=False."
        )


def _problems(found: PyTree, wanted: PyTree, nearby: PyTree) -> Iterator[str]:
    """Each argument is `(output, buffers)`. `nearby` is Paddle's from nearly the same input."""
    ours = {f"output{jax.tree_util.keystr(p)}": y for p, y in _pytrees.leaves_with_path(found[0])}
    paddles, others = _pytrees.leaves(wanted[0]), _pytrees.leaves(nearby[0])
    if len(ours) != len(paddles):
        yield f"has {len(ours)} outputs, not {len(paddles)}"
    arrays = list(zip(ours, ours.values(), paddles, others, strict=False))
    arrays += [(f"the buffer {k}", found[1][k], x, nearby[1][k]) for k, x in wanted[1].items()]
    for name, *three in arrays:
        if difference := _difference(*map(np.asarray, three)):
            yield f"gives {name} with {difference}"


def _difference(ours: np.ndarray, paddles: np.ndarray, nearby: np.ndarray) -> str:
    if nearby.shape != paddles.shape:
        return ""
    if ours.shape != paddles.shape and not ours.size == paddles.size == 1:
        return f"the shape {list(ours.shape)}, where Paddle has {list(paddles.shape)}"
    if not jnp.issubdtype(paddles.dtype, jnp.inexact):
        count = np.count_nonzero(ours != paddles) * np.array_equal(nearby, paddles)
        return f"{count} of {ours.size} values other than Paddle's" if count else ""
    tolerance = 5e-2 if paddles.dtype.itemsize < 4 else 1e-3
    ours, paddles, nearby = (x.astype(complex) for x in (ours, paddles, nearby))
    finite = np.isfinite(paddles) & np.isfinite(nearby)
    scale, spread = (
        np.abs(x).max(initial=0) for x in (paddles[finite], paddles[finite] - nearby[finite])
    )
    if np.allclose(ours, paddles, 0, tolerance * scale + 10 * spread + 1e-6, equal_nan=True):
        return ""
    return f"values up to {np.abs(ours - paddles).max():.3g} from Paddle's, which reach {scale:.3g}"
