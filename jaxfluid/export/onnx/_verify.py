"""Running a new ONNX model in onnxruntime, against the program that it came from."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import onnxruntime

from jaxfluid.errors import CaptureError
from jaxfluid.export._export import Arguments, reason
from jaxfluid.export.onnx._sizes import evaluate, variables_in
from jaxfluid.export.onnx._trace import Traced, run
from jaxfluid.jit import PartialProgram

REFUSAL = "jaxfluid check:"  # starts the name of each node that fails for a wrong input
_SECONDS = 60  # for a run, since made-up inputs may never end a loop
_TOLERANCE, _HALF_TOLERANCE, _FLOOR = 1e-3, 5e-2, 1e-5
_STRAYS = 1e-3  # the share of elements that rounding may tip over a threshold, as in an argmax
_UNCHECKED = "To write it unchecked, pass check=False to jf.save_program."


def open_session(data: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common class
        raise CaptureError(
            f"onnxruntime cannot open the converted model: {reason(error)}. Compute that part in "
            "float32 or int32, or export the model as StableHLO, to a path without .onnx."
        ) from error


def verify(
    session: Any,
    program: PartialProgram,
    arguments: Arguments,
    weights: Sequence[Any],
    traced: Traced,
    has_halves: bool,
) -> None:
    """Compares the two on the first of some made-up inputs that the program takes."""
    refusals = []
    for feeds in _trials(traced, arguments.examples):
        where = ", ".join(f"{name} {list(x.shape)}" for name, x in feeds.items()) or "no input"
        results = _run_session(session, feeds)
        if isinstance(results, str) and REFUSAL in results:
            refusals.append(results.partition(REFUSAL)[2].partition("' Status")[0].strip(" ."))
            continue
        try:
            with jax.default_matmul_precision("highest"):
                _, expected = run(program, arguments, *weights, *feeds.values())
        except Exception as error:  # the user's code may raise anything
            refusals.append(reason(error))
            continue
        if isinstance(results, str):
            raise CaptureError(f"The ONNX model fails for {where}: {results}. {_UNCHECKED}")
        for name, result, wanted in zip(traced.fetches, results, expected, strict=True):
            tolerance = _HALF_TOLERANCE if has_halves else _TOLERANCE
            if problem := _difference(result, np.asarray(wanted), tolerance):
                raise CaptureError(
                    f"The ONNX model differs from the program for {where}: its output {name!r} "
                    f"{problem}. The program magnifies rounding errors, or the conversion is "
                    f"wrong. {_UNCHECKED}"
                )
        return
    raise CaptureError(
        f"The ONNX model cannot be checked, as no made-up input was taken: {refusals[0]}. Put "
        f"example arrays in input_spec. {_UNCHECKED}"
    )


def _run_session(session: Any, feeds: dict[str, np.ndarray]) -> list[np.ndarray] | str:
    """The outputs, or why there are none."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    timer = threading.Timer(_SECONDS, setattr, (options, "terminate", True))
    timer.start()
    try:
        return session.run(None, feeds, options)
    except Exception as error:  # onnxruntime's errors have no common class
        if options.terminate:
            raise CaptureError(
                f"The ONNX model cannot be checked, as it ran for over {_SECONDS} s on made-up "
                f"inputs. Put example arrays in input_spec. {_UNCHECKED}"
            ) from None
        return reason(error)
    finally:
        timer.cancel()


def _trials(traced: Traced, examples: Sequence[Any]) -> Iterator[dict[str, np.ndarray]]:
    """Inputs, from the most telling. Numbers are small and positive, which most programs take."""
    random = np.random.default_rng(0)
    for side in (32, 4, 1, 256):
        sizes: dict[str, int] = {}
        for x in traced.feeds.values():
            for axis, size in enumerate(x.shape):
                # Neighbours differ, so that a mix-up of two sizes shows.
                choices = (side, 2 * side) if axis and str(size).isidentifier() else (2, 3)
                for name in variables_in(size):
                    sizes.setdefault(name, 1 if side == 1 else choices[len(sizes) % 2])
        for low, high in ((1, 3), (0, 1), (1, 1), (0, 0)):
            feeds = {}
            for (name, x), example in zip(traced.feeds.items(), examples, strict=True):
                shape = [evaluate(size, sizes) for size in x.shape]
                if example is not None:
                    array = example
                elif x.dtype.kind == "f":
                    array = random.uniform(0.1, 1, shape)
                else:
                    array = random.integers(
                        *((0, 2) if x.dtype == bool else (low, high + 1)), shape
                    )
                feeds[name] = np.asarray(array, x.dtype)
            yield feeds


def _difference(result: np.ndarray, wanted: np.ndarray, tolerance: float) -> str | None:
    if result.shape != wanted.shape:
        return f"has the shape {list(result.shape)}, not {list(wanted.shape)}"
    if wanted.dtype.kind in "biu":
        wrong = result != wanted
    else:
        wanted = wanted.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)])
        margin = tolerance * (scale.mean() if scale.size else 0) + _FLOOR
        wrong = ~np.isclose(result, wanted, tolerance, margin, equal_nan=True)
    if wrong.sum() <= _STRAYS * wrong.size:
        return None
    return (
        f"has {result[wrong][0]:g} for {wanted[wrong][0]:g}, and is off in {wrong.sum()} of "
        f"{wrong.size} places"
    )
