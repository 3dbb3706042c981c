"""A user's `loss_fn` with its model: the `net` that it gets, and the errors for a wrong one."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from jaxfluid._checks import optional_number
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentTypeError, JaxfluidError
from jaxfluid.jit import Convert, PartialProgram, flow, to_static, trains_in_train_mode
from jaxfluid.nn import Method, bound_method, find_model, model_of

_FORM = "loss_fn must be a function (net, *batch) that calls the model"
_EXAMPLE = "Write one such as: lambda net, x, y: F.mse_loss(net(x), y)"
# Nothing in these takes a model.
_ARRAY_LIBRARIES = ("jaxfluid.functional.", "jaxfluid.nn.", "optax.losses.")


class Loss:
    """A `loss_fn` of a model, or of a program, whose method, mode and loop bound it takes."""

    def __init__(
        self, model: object, loss_fn: Callable[..., PyTree], max_loop_steps: int | None = None
    ) -> None:
        _check_loss_fn(loss_fn)
        self.model, self.function = model_of(model), loss_fn
        self.method: Method = None
        self.training = True
        if isinstance(model, PartialProgram):
            self.method, self.training = model.method, trains_in_train_mode(model)
            max_loop_steps = model.max_loop_steps if max_loop_steps is None else max_loop_steps
        self.max_loop_steps = optional_number("max_loop_steps", max_loop_steps)
        self.name = f"{self.model.name} with {_name(loss_fn)}"

    def __call__(self, net: object, /, *batch: PyTree) -> PyTree:
        """The loss, with no control flow converted. It suits `jf.init(method=)`."""
        return self.function(with_method(net, self.method, lambda function: function), *batch)

    def program(self) -> PartialProgram:
        """The loss as a new program, `(params, buffers, *batch)`, in the mode of a step."""
        # Guards look for the user's code in a library's closures, but not in its objects.
        function, method, bound = self.function, self.method, self.max_loop_steps

        def loss(net: object, *batch: PyTree) -> PyTree:
            def body(convert: Convert) -> PyTree:
                return convert(function)(with_method(net, method, convert), *batch)

            return flow.capture_inline(body, bound)

        program = to_static(self.model, method=loss if method else function, max_loop_steps=bound)
        return program if self.training else program.eval()

    @contextlib.contextmanager
    def explaining_arguments(
        self, batch: Sequence[PyTree], named: Mapping[str, PyTree]
    ) -> Iterator[None]:
        """Explains the `TypeError` from a `loss_fn` that cannot take the model and this batch."""
        try:
            yield
        except TypeError as error:
            misfit = not isinstance(error, JaxfluidError) and _misfit(self.function, batch, named)
            if not misfit:
                raise
            raise ArgumentTypeError(f"{_FORM}, but {misfit}. {_EXAMPLE}") from error


def with_method(net: object, method: Method, convert: Convert) -> object:
    """What a loss function gets as `net`: the bound model, but with `method` as its call."""
    if method is None:
        return net
    run_method = convert(bound_method(net, method))
    return _WithMethod(lambda _, /, *args, **kwargs: run_method(*args, **kwargs), net)


class _WithMethod(functools.partial[PyTree]):
    def __getattr__(self, name: str) -> object:
        return getattr(self.args[0], name)


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _check_loss_fn(loss_fn: object) -> None:
    """Refuses what cannot be called, and a library's loss of a prediction and a label."""
    if not callable(loss_fn):
        raise ArgumentTypeError(f"{_FORM}, not {type(loss_fn).__name__}. {_EXAMPLE}")
    while isinstance(loss_fn, functools.partial):
        loss_fn = loss_fn.func
    code = type(loss_fn).__call__ if find_model(loss_fn) else loss_fn
    if _is_the_librarys_own(code):
        raise ArgumentTypeError(f"{_FORM}, but {_name(loss_fn)} takes only arrays. {_EXAMPLE}")


def _is_the_librarys_own(code: object) -> bool:
    module, name = str(getattr(code, "__module__", "")), getattr(code, "__qualname__", "")
    if not module.startswith(_ARRAY_LIBRARIES):
        return False
    # functools.wraps gives a user's adapter the names of what it wraps.
    named = sys.modules.get(module)
    for part in name.split("."):
        named = getattr(named, part, None)
    return named is code


def _misfit(
    loss_fn: Callable[..., PyTree], batch: Sequence[PyTree], named: Mapping[str, PyTree]
) -> str | None:
    try:
        # A decorator may supply arguments, so only the outermost signature is sure.
        signature = inspect.signature(loss_fn, follow_wrapped=find_model(loss_fn) is not None)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(None, *batch, **named)
    except TypeError as error:
        given = ", ".join(["net", *(f"batch[{i}]" for i in range(len(batch))), *named])
        return f"it takes ({', '.join(signature.parameters)}) and is given ({given}): {error}"
    return None
