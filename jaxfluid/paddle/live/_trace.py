"""From a live layer to a graph: Paddle runs its `forward` in static mode, on the inputs' shapes."""

import dataclasses
import linecache
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from jaxfluid import _pytrees
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import CaptureError
from jaxfluid.export import InputSpec
from jaxfluid.paddle._graph import Graph
from jaxfluid.paddle.live import _paddle, _pylayer
from jaxfluid.paddle.live._snapshot import random_state, unchanged
from jaxfluid.paddle.live._state import tensors_of, to_numpy
from jaxfluid.paddle.ops import HARMLESS
from jaxfluid.paddle.program import parse_pir

_OUTPUT, _TENSOR = "output ", "@tensor "
_MANY_CALLS = 72_072_000  # past any warm-up, and a multiple of the usual periods
_PACKAGE = Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Trace:
    """One kind of call.

    Attributes:
        outputs: what the call returns, with an `InputSpec` for each tensor.
        keys: the stored variables that are in the state dict, whose keys are their names.
        constants: the other stored variables.
    """

    graph: Graph
    outputs: PyTree
    keys: frozenset[str]
    constants: Mapping[str, np.ndarray]


def is_spec(leaf: object) -> bool:
    return isinstance(leaf, InputSpec)


def trace(layer: Any, inputs: PyTree, set_mode: Callable[[], None]) -> Trace:
    """`inputs` is `(args, kwargs)`, with an `InputSpec` for each tensor.

    The source is rewritten by Paddle only if it branches on a tensor, or reads an open size.
    """
    with unchanged(layer) as snapshot:
        keys = {id(tensor): key for key, tensor in tensors_of(layer).items()}
        before, failure = random_state(), None

        counters, kept = list[tuple[Any, Any, int]](), list[tuple[Any, Any]]()

        def note_state() -> None:
            for owner, key, old in snapshot.changes():
                if type(old) is int and type(owner[key]) is int:
                    counters.append((owner, key, owner[key]))
                elif old is None and _paddle.is_value(owner[key]):
                    kept.extend([(owner, key)] * _paddle.depends_on_inputs(owner[key]))

        def attempt(convert: bool, keep_counters: bool = False) -> Trace:
            snapshot.restore(keep_counters)
            set_mode()
            after = (lambda: None) if keep_counters else note_state
            return _attempt(layer, inputs, keys, convert, after)

        def much_later(convert: bool) -> list[object] | None:
            """A call after many others, for which the tensors that those kept cannot be read."""
            snapshot.restore(keep_counters=True)
            for owner, key, before in counters:
                if (step := owner[key] - before) > 0:
                    owner[key] = (_MANY_CALLS - 1) * step
            for owner, key in kept:
                owner[key] = object()
            set_mode()
            try:
                return _outline(_attempt(layer, inputs, keys, convert, lambda: None))
            except Exception:  # the user's code may raise anything
                return None

        for convert in (False, True):
            try:
                first = attempt(convert)
                break
            except Exception as error:  # the user's code may raise anything
                failure = error if failure is None or _needs_conversion(failure) else failure
        else:
            assert failure is not None
            raise explained(failure, f"Paddle cannot trace {type(layer).__name__}") from failure
        if random_state() != before:
            raise CaptureError(
                f"{type(layer).__name__} draws from Python's or NumPy's random generator, and a "
                "trace would keep one draw for ever. Draw with Paddle, as in paddle.rand."
            )
        # More traces show whether Python state, such as a counter, has entered the first.
        outline = _outline(first)
        is_steady = _outline(attempt(convert, keep_counters=True)) == outline
        if not is_steady or ((counters or kept) and much_later(convert) != outline):
            raise CaptureError(
                f"{type(layer).__name__} computes something else at each call, from Python state "
                "that a trace would freeze. Keep that state in a buffer, or pass it as an input."
            )
        return first


class _OpenSize(BaseException):
    """Plain Python has read a size of -1, which it would take for a number."""


def _needs_conversion(error: Exception) -> bool:
    return "bool(" in str(error) or "is not known while tracing" in str(error)


def _attempt(
    layer: Any, inputs: PyTree, keys: Mapping[int, str], convert: bool, after: Callable[[], None]
) -> Trace:
    paddle, leaves = _paddle.module(), list[InputSpec]()

    def feed(spec: InputSpec) -> Any:
        shape = [-1 if size is None else size for size in spec.shape]
        value = paddle.static.data(spec.name, shape, spec.dtype.name)
        value.stop_gradient = spec.dtype.kind in "biu"
        return value

    def fetch(y: Any) -> Any:
        if not (_paddle.is_value(y) or _paddle.is_tensor(y)):
            return y
        _paddle.mark(y if _paddle.is_value(y) else paddle.assign(y), f"{_OUTPUT}{len(leaves)}")
        leaves.append(InputSpec([], name=f"{_OUTPUT}{len(leaves)}"))
        return leaves[-1]

    def on_open_size(frame: FrameType) -> None:
        if not convert and _is_users(frame.f_code.co_filename):
            raise _OpenSize

    with (
        _paddle.building() as (program, tensors_read),
        _paddle.applying_pylayers(_pylayer.apply),
        _paddle.refusing_hooks(),
        _paddle.rebinding_buffers(),
        _paddle.translating_old_ops(),
        _paddle.joining_scalars(),
        _paddle.writing_in_place(),
        _paddle.lifting_eager_operands(),
    ):
        _paddle.share_rnn_weights(layer)
        args, kwargs = _pytrees.tree_map(lambda x: feed(x) if is_spec(x) else x, inputs)
        try:
            with _paddle.observing_open_shapes(on_open_size):
                result = (_paddle.converted(layer) if convert else layer)(*args, **kwargs)
        except _OpenSize as error:
            failure = ValueError("This size is not known while tracing")
            raise failure.with_traceback(error.__traceback__) from None
        outputs = _pytrees.tree_map(fetch, plain(result))
        after()
        tensors = tensors_read()
        for index, (tensor, value) in enumerate(tensors):
            if value.stop_gradient and not tensor.stop_gradient:
                name = keys.get(id(tensor), "a weight")
                raise ValueError(f"forward sets stop_gradient on {name}. Set it before from_layer")
            _paddle.mark(value, f"{_TENSOR}{index}")
        root = _paddle.serialised(program)
    # Paddle's own names need not be unique, so each stored variable is found by its mark.
    names = [keys.get(id(tensor)) for tensor, _ in tensors]
    renamed = _name_parameters(root, names)
    graph = parse_pir(root, is_traced=True)
    graph = dataclasses.replace(
        graph,
        block=_pylayer.with_custom_gradients(graph.block),
        fetches=tuple(sorted(graph.fetches, key=lambda fetch: int(fetch[0][len(_OUTPUT) :]))),
        changing=frozenset(filter(None, names)),
    )
    constants = {name: to_numpy(tensors[i][0]) for i, name in renamed.items() if not names[i]}
    return Trace(graph, outputs, graph.changing, constants)


def plain(result: Any) -> PyTree:
    """`result`, with the containers that JAX does not know as dicts, tuples and lists."""
    if isinstance(result, Mapping):
        return {key: plain(item) for key, item in result.items()}
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        return plain(vars(result))
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return type(result)(*map(plain, result))
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(plain, result))
    return result


def _blocks(parent: Any) -> Iterator[Any]:
    for block in (block for region in parent.get("regions", ()) for block in region["blocks"]):
        yield block
        for op in block["ops"]:
            yield from _blocks(op)


def _name_parameters(root: Any, keys: Sequence[str | None]) -> dict[int, str]:
    """Edits a serialised program: each tensor is named by its key, and the marks are no outputs."""
    places: dict[int, int] = {}
    for block in _blocks(root["program"]):
        for op in [op for op in block["ops"] if op["#"] == "1.fetch"]:
            (name,) = (item["AT"]["D"] for item in op["A"] if item["N"] == "name")
            if name.startswith(_TENSOR):
                places[op["I"][0]["%"]] = int(name.removeprefix(_TENSOR))
            if not name.startswith(_OUTPUT):
                op.update(
                    {"#": "0.mark" if name.startswith(_pylayer.MARK) else "0.unused", "O": []}
                )
    top, *inner = _blocks(root["program"])
    for block in inner:  # Paddle 3.0 declares a tensor in the block that first reads it
        top["ops"][:0] = [op for op in block["ops"] if op["#"] == "p"]
        block["ops"] = [op for op in block["ops"] if op["#"] != "p"]
    names: dict[int, str] = {}
    for op in top["ops"]:
        if op["#"] == "p" and (place := places.get(op["O"]["%"])) is not None:
            op["A"][3] = names[place] = keys[place] or f"constant {len(names)}"
            op["OA"][0] = 1  # stored, which Paddle says only of what it saves
    return names


def _outline(found: Trace) -> list[object]:
    ops = [
        (op.type, op.inputs, repr({k: v for k, v in op.attributes.items() if k not in HARMLESS}))
        for op in found.graph.block.walk()
    ]
    return [ops, [array.tobytes() for array in found.constants.values()]]


def _is_users(file: str) -> bool:
    path = Path(file)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in file
    is_standard = (
        is_standard or "decorator" in path.parts[-2:] or file.startswith(("<frozen", "<decorator"))
    )
    return not (_paddle.is_own_file(file) or path.is_relative_to(_PACKAGE) or is_standard)


def explained(error: Exception, problem: str) -> CaptureError:
    """`error`, with the last line of the user's code that it passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [_paddle.source_line(frame.f_code.co_filename, line) for frame, line in frames]
    cited = [
        f"{file}:{line}: {linecache.getline(file, line).strip()}\n"
        for file, line in lines
        if _is_users(file)
    ]
    cause = " ".join(str(error).split())[:600].rstrip(".")
    return CaptureError(f"{''.join(cited[-1:])}{problem}: {type(error).__name__}: {cause}.")
