"""Every private or undocumented name of Paddle that is used, for releases 3.0 to 3.3.

This is the file to check after an upgrade.
"""

import contextlib
import ctypes
import importlib
import json
import operator
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from jaxfluid.errors import ArgumentTypeError

_OPERATORS = "add sub mul truediv floordiv mod pow matmul lt le gt ge eq ne neg getitem"


def module() -> Any:
    """Paddle, which whoever has one of its objects has imported."""
    paddle = sys.modules.get("paddle")
    if paddle is None or not hasattr(paddle, "pir") or paddle.__version__.startswith("2."):
        raise ArgumentTypeError(
            'This call takes an object of Paddle 3. Install that with the extra "paddle".'
        )
    return paddle


def _first(*places: str) -> Any:
    """The first of the names `module:attribute` that this release has."""
    for place in places:
        name, _, attribute = place.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(f"paddle.{name}"), attribute)
    raise ArgumentTypeError(f"Paddle {module().__version__} lacks {places[0]}. Use 3.0 to 3.3.")


def is_value(x: object) -> bool:
    """Whether `x` is a tensor of a program that is being built."""
    return isinstance(x, module().pir.Value)


def is_tensor(x: object) -> bool:
    """Whether `x` is an eager tensor. `isinstance` with `paddle.Tensor` takes values for them."""
    paddle = sys.modules.get("paddle")
    return paddle is not None and paddle.base.core.eager.Tensor in type(x).__mro__


def has_data(tensor: Any) -> bool:
    return tensor._is_initialized()


def share_rnn_weights(layer: Any) -> None:
    """Paddle 3.0 takes no list of eager tensors while it builds a program, and an RNN has one."""
    for part in layer.sublayers(True) if module().__version__.startswith("3.0") else ():
        if isinstance(part, module().nn.layer.rnn.RNNBase) and "_all_weights" in vars(part):
            vars(part)["_all_weights"] = list(map(_as_value, part._all_weights))


def may_have_hooks(tensor: Any) -> bool:
    """Paddle does not show a tensor's gradient hooks, but it numbers them from 0."""
    number = tensor._register_grad_hook(lambda gradient: gradient)
    tensor._remove_grad_hook(number)
    return number > 0


def is_sparse_table(layer: Any) -> bool:
    return isinstance(layer, module().nn.Embedding) and bool(layer._sparse)


@contextlib.contextmanager
def keeping_global_state() -> Iterator[None]:
    """Restores the mode that `train()` sets for all layers, the random state and the names.

    The caller's `no_grad` and `auto_cast` do not reach the block.
    """
    paddle = module()
    tracer, random = paddle.base.framework._dygraph_tracer(), paddle.get_rng_state()
    mode = tracer._train_mode
    try:
        static = _first("jit.dy2static.program_translator:StaticFunction")
        with (
            paddle.utils.unique_name.guard(),
            _without_native_warnings(),
            paddle.enable_grad(),
            paddle.amp.auto_cast(enable=False),
            _replacing(static, "__call__", static._call_dygraph_function),  # as it was written
        ):
            yield
    finally:
        tracer._train_mode = mode
        paddle.set_rng_state(random)


@contextlib.contextmanager
def _without_native_warnings() -> Iterator[None]:
    """Paddle's C++ warns through glog, whose level has no setting once it has started."""
    path = Path(module().__file__).parent / "base/libpaddle.so"
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(str(path)), "_ZN3fLI17FLAGS_minloglevelE")
    except (OSError, ValueError):  # another platform's build
        level = ctypes.c_int()
    before, level.value = level.value, max(level.value, 2)
    try:
        yield
    finally:
        level.value = before


@contextlib.contextmanager
def building() -> Iterator[tuple[Any, Callable[[], list[tuple[Any, Any]]]]]:
    """Has Paddle's calls add ops to a new program.

    Gives the program, and a function that pairs each eager tensor that it reads with its value.
    """
    paddle, places = module(), ("jit.dy2static", "jit.pir_dy2static")
    recorder, in_place = (
        _first(*(f"{place}.parameter_recorder:{name}" for place in places))
        for name in ("_global_parameter_recorder", "_global_inplace_map")
    )
    to_static = _first("base.dygraph.base:to_static_mode_guard")
    with contextlib.ExitStack() as stack:
        stack.enter_context(paddle.base.framework._dygraph_guard(None))
        program = paddle.static.Program()
        stack.enter_context(paddle.static.program_guard(program, paddle.static.Program()))
        stack.enter_context(to_static(True))
        with contextlib.suppress(ArgumentTypeError):  # 3.0 needs none
            cast = _first("jit.dy2static.utils:static_op_arg_cast_guard")
            stack.enter_context(cast(_first("jit.dy2static.utils:_convert_into_value")))
        stack.callback(in_place.pop, program)
        stack.callback(recorder.pop, program)
        yield program, lambda: list(zip(*recorder.pop(program), strict=True))


def mark(value: Any, name: str) -> None:
    """Adds a fetch op, by which `value` can be found in the serialised program."""
    module()._pir_ops.fetch(value, name, 0)


def serialised(program: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.json")
        serialise = module().base.core.serialize_pir_program
        # The releases that ask for the format's version number it from 1 for 3.0.
        asks = "pir_version: int," in serialise.__doc__
        serialise(program, str(path), *[int(module().version.minor) + 1] * asks)
        return json.loads(path.read_bytes())


def converted(layer: Any) -> Callable[..., Any]:
    """The call of `layer`, with its Python control flow rewritten by Paddle."""
    return _first("jit.dy2static.convert_call_func:convert_call")(layer)


def source_line(file: str, line: int) -> tuple[str, int]:
    """Where a line of rewritten code came from."""
    found = _first("jit.dy2static.origin_info:global_origin_info_map").get((file, line))
    return (file, line) if found is None else (found.location.filepath, found.location.lineno)


def is_own_file(file: str) -> bool:
    """Whether `file` is part of Paddle's framework, and not one of the models that come with it."""
    root = Path(module().__file__).parent
    return Path(file).is_relative_to(root) and not Path(file).is_relative_to(root / "vision/models")


@contextlib.contextmanager
def _replacing(owner: Any, name: str, new: object) -> Iterator[None]:
    old = vars(owner).get(name)
    setattr(owner, name, new)
    try:
        yield
    finally:
        delattr(owner, name) if old is None else setattr(owner, name, old)


def observing_open_shapes(observer: Callable[[FrameType], None]) -> Any:
    """Shows `observer` each frame that reads a shape with a size of -1."""
    kind = module().pir.Value
    original = vars(kind)["shape"]

    def shape(value: Any) -> Any:
        if -1 in (found := original.fget(value)):
            observer(sys._getframe(1))
        return found

    return _replacing(kind, "shape", property(shape, original.fset))


def writing_in_place() -> Any:
    """Has `x.add_(y)` and its kin change `x`. In static mode Paddle only returns their results."""
    paddle, owner = module(), importlib.import_module("paddle.utils.inplace_utils")

    def find(path: str) -> Callable[..., Any]:
        function = operator.attrgetter(path.removeprefix("paddle."))(paddle)

        def in_place(x: Any, *args: Any, **kwargs: Any) -> Any:
            result = function(x := _as_value(x), *args, **kwargs)
            if (result.shape, result.dtype) == (x.shape, x.dtype):
                paddle.assign(result, x)
                x.stop_gradient = x.stop_gradient and result.stop_gradient
            elif x.persistable or _is_in_inner_block():
                raise NotImplementedError(f"{path}_ changes a shape in place. Use {path}")
            else:
                x.value_assign(result)
            return x

        return in_place

    return _replacing(owner, "eval", find)  # by which it finds the function without the "_"


@contextlib.contextmanager
def rebinding_buffers() -> Iterator[None]:
    """Has `self.buffer = y` leave what was read before as it is. Paddle would write into that."""
    paddle, read = module(), dict[tuple[int, str], list[Any]]()
    get, put = paddle.nn.Layer.__getattr__, paddle.nn.Layer.__setattr__

    def read_attribute(layer: Any, name: str) -> Any:
        if not is_value(value := get(layer, name)) or name not in vars(layer).get("_buffers", ()):
            return value
        (handle := paddle.pir.fake_value()).value_assign(value)
        read.setdefault((id(layer), name), []).append(handle)
        return handle

    def set_attribute(layer: Any, name: str, value: Any) -> None:
        handles = [x for x in read.get((id(layer), name), ()) if x.persistable]
        # A copy that is made inside a branch or a loop could not be read after it.
        if handles and is_value(value) and not _is_in_inner_block():
            before = paddle.assign(handles[0])
            for handle in handles:
                handle.value_assign(before)
        if is_value(value) and name in vars(layer).get("_buffers", ()):
            value = paddle.assign(value)  # or another buffer would be taken for a parameter
        put(layer, name, value)

    with (
        _replacing(paddle.nn.Layer, "__getattr__", read_attribute),
        _replacing(paddle.nn.Layer, "__setattr__", set_attribute),
    ):
        yield


def _is_in_inner_block() -> bool:
    return bool(module().pir.get_current_insertion_point().block().parent_block)


def _as_value(x: Any) -> Any:
    return _first("base.dygraph.base:_convert_into_variable")(x) if is_tensor(x) else x


@contextlib.contextmanager
def lifting_eager_operands() -> Iterator[None]:
    """Lets an eager tensor stand left of an operator, where Paddle's own method would crash."""
    kind = module().base.core.eager.Tensor

    def lifted(name: str) -> Callable[..., Any]:
        original = getattr(kind, name)

        def method(x: Any, *others: Any) -> Any:
            if name in ("__eq__", "__ne__") and not is_value(others[0]):  # as a set asks
                return original(x, *others)
            return getattr(_as_value(x), name)(*others)

        return method

    names = [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")]
    with contextlib.ExitStack() as stack:
        for name in (n for n in names if hasattr(kind, n) and hasattr(module().pir.Value, n)):
            stack.enter_context(_replacing(kind, name, lifted(name)))
        yield


def depends_on_inputs(value: Any) -> bool:
    """Whether `value` comes from the values of the program's inputs, and not just their shapes."""
    seen, waiting = set[int](), [value]
    while waiting:
        if (op := waiting.pop().get_defining_op()) is None or op.name() == "pd_op.data":
            return True
        if op.id() not in seen and not op.name().startswith("pd_op.shape"):
            seen.add(op.id())
            waiting += [x for x in op.operands_source() if x.initialized()]
    return False


def refusing_hooks() -> Any:
    """A hook runs after `forward` has ended, and reads whatever has changed by then."""

    def register_hook(*_: Any) -> None:
        raise NotImplementedError("A gradient hook cannot be traced. Write it as a PyLayer")

    return _replacing(module().pir.Value, "register_hook", register_hook)


@contextlib.contextmanager
def applying_pylayers(apply: Callable[..., Any]) -> Iterator[None]:
    """Has `SomePyLayer.apply(...)` call `apply(SomePyLayer, ...)`, in rewritten source too."""
    paddle, operators = module(), importlib.import_module("paddle.jit.dy2static.convert_operators")
    with (
        _replacing(paddle.autograd.PyLayer, "apply", classmethod(paddle.jit.not_to_static(apply))),
        _replacing(operators, "StaticPyLayer", lambda kind: kind),
    ):
        yield


# For each op that PaddleDetection adds in Paddle 2's way: its kernel's arguments, and its results.
_OLD_OPS = {
    "multiclass_nms3": (
        "BBoxes Scores RoisNum score_threshold nms_top_k keep_top_k nms_threshold normalized "
        "nms_eta background_label",
        "Out Index NmsRoisNum",
    ),
    "matrix_nms": (
        "BBoxes Scores score_threshold nms_top_k keep_top_k post_threshold use_gaussian "
        "gaussian_sigma background_label normalized",
        "Out Index RoisNum",
    ),
    "prior_box": (
        "Input Image min_sizes max_sizes aspect_ratios variances flip clip step_w step_h offset "
        "min_max_aspect_ratios_order",
        "Boxes Variances",
    ),
    "box_coder": (
        "PriorBox PriorBoxVar TargetBox code_type box_normalized axis variance",
        "OutputBox",
    ),
}


@contextlib.contextmanager
def translating_old_ops() -> Iterator[None]:
    """Lets source that calls `LayerHelper.append_op`, which Paddle 3 refuses, add those ops."""
    paddle, helper = module(), _first("base.layer_helper:LayerHelper")

    def placeholder(*_: Any, **__: Any) -> Any:
        return paddle.pir.fake_value()

    def append_op(
        _: Any, type: str, inputs: Any = None, outputs: Any = None, attrs: Any = None
    ) -> None:
        if type not in _OLD_OPS:
            raise NotImplementedError(f"The op {type} is added in a way that only Paddle 2 traces")
        arguments, results = map(str.split, _OLD_OPS[type])
        given = dict[str, Any](RoisNum=None, PriorBoxVar=None, max_sizes=[], variance=[])
        given |= inputs | attrs
        values = getattr(paddle._C_ops, type)(*(given[name] for name in arguments))
        for name, value in zip(results, [values] if is_value(values) else values, strict=True):
            if name in outputs:
                outputs[name].value_assign(value)

    with (
        _replacing(helper, "create_variable_for_type_inference", placeholder),
        _replacing(helper, "append_op", append_op),
    ):
        yield


def joining_scalars() -> Any:
    """Lets one branch of an `if` give a scalar, and the other `zeros([1])`, as older source does.

    The result has the shape that the first branch gives it.
    """
    paddle, selector = module(), _first("static.nn.control_flow:OutputSelector")
    original = selector.precision_promotion

    def join(outputs: Any, name: str) -> Any:
        first, second = original(outputs, name)
        if is_value(first) and is_value(second):
            shapes = first.shape, second.shape
            if shapes[0] != shapes[1] and {*shapes[0], *shapes[1]} == {1}:
                with outputs[1][1]():  # the second branch's block
                    second = paddle.reshape(second, shapes[0])
        return first, second

    return _replacing(selector, "precision_promotion", staticmethod(join))


# Optimizers and schedulers


def parameter_groups(optimizer: Any) -> list[Mapping[str, Any]]:
    """The optimizer's groups, or the one that it amounts to, each with every setting filled in."""
    groups = optimizer._param_groups
    if groups and isinstance(groups[0], dict):
        return [optimizer._default_dict | group for group in groups]
    # The settings are attributes too, which a training loop may have changed.
    now = {k: getattr(optimizer, f"_{k}", v) for k, v in optimizer._default_dict.items()}
    return [now | {"params": groups, "grad_clip": optimizer._grad_clip}]


def setting(optimizer: Any, name: str) -> Any:
    """An argument that holds for all groups, or None if this optimizer has no such."""
    return getattr(optimizer, f"_{name}", getattr(optimizer, name, None))


def regularizers(optimizer: Any, group: Mapping[str, Any], parameter: Any) -> list[Any]:
    """What is added to a parameter's gradient. Momentum keeps an L2 decay apart, for its kernel."""
    if getattr(parameter, "regularizer", None) is not None:
        return [parameter.regularizer]
    found = [] if optimizer.regularization is None else [optimizer.regularization]
    if group.get("regularization_method") == "l2_decay":
        found.append(module().regularizer.L2Decay(group["regularization_coeff"]))
    return found


def coefficient(regularizer: Any) -> float:
    return float(regularizer._coeff)


def own_rate(parameter: Any) -> Any:
    """The factor from a `ParamAttr` or a group."""
    return (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)


def has_gradient(parameter: Any) -> bool:
    return parameter._grad_ivar() is not None


def master_weight(optimizer: Any, parameter: Any) -> Any:
    return optimizer._master_weights.get(parameter.name)


def accumulators(optimizer: Any, parameter: Any) -> dict[str, Any]:
    """A parameter's slots, by their kind."""
    master = master_weight(optimizer, parameter)
    owner = parameter.name if master is None else master.name
    prefix = "" if optimizer._name is None else f"{optimizer._name}_"
    slots = optimizer._accumulators.items()
    return {kind.removeprefix(prefix): own[owner] for kind, own in slots if owner in own}


def pending_accumulators(optimizer: Any) -> Mapping[str, Any]:
    """What `set_state_dict` has left for the next step to take, by the names in a `.pdopt`."""
    return optimizer._accumulators_holder


def one_cycle_arguments(scheduler: Any) -> dict[str, Any]:
    rates, peak = scheduler._lr_config, scheduler._step_config[1]
    is_cosine = scheduler.anneal_func == scheduler._cos_annealing
    return {
        "max_learning_rate": rates[1],
        "divide_factor": rates[1] / rates[0],
        "end_learning_rate": rates[-1],
        "phase_pct": (peak + 1) / scheduler.total_steps,
        "anneal_strategy": "cos" if is_cosine else "linear",
        "three_phase": len(rates) == 4,
    }


def cyclic_arguments(scheduler: Any) -> dict[str, Any]:
    up = round(scheduler.cycle_size * scheduler.step_up_pct)
    is_stock = getattr(scheduler.scale_fn, "__self__", None) is scheduler
    return {
        "base_learning_rate": scheduler.base_lr,
        "max_learning_rate": scheduler.max_lr,
        "step_size_up": up,
        "step_size_down": round(scheduler.cycle_size) - up,
        "mode": scheduler.mode if is_stock else "triangular",
        "exp_gamma": scheduler.gamma,
        "scale_fn": None if is_stock else scheduler.scale_fn,
    }
