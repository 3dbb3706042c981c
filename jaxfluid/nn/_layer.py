"""`Layer`, the base class of layers."""

import contextvars
import dataclasses
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, cast

import flax.linen as linen
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxfluid import _compat
from jaxfluid._pytrees import PyTree, tree_map
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._idioms import (
    FROM_LAYER,
    HINTS,
    HOW_TO_RUN,
    UNBOUND_HINT,
    UNOWNED_HINT,
    Buffer,
    LayerAttributeError,
    UnnamedParameter,
    check_not_paddles,
)
from jaxfluid.nn._keywords import Aliases, accepting_aliases
from jaxfluid.nn._model import is_training
from jaxfluid.nn._structure import describe
from jaxfluid.nn.initializer import Constant, Initializer, XavierUniform, create_sharded, splitting
from jaxfluid.sharding import is_row_sharded

# A `weight_attr` or `bias_attr`: an initialiser, None or True for the default, False for no array.
Attr = Initializer | bool | None

# Stock linen's BatchNorm uses this collection too, so one name serves every lifted transform.
BUFFERS = "batch_stats"

_COMPUTE_DTYPES = ("bfloat16", "float16", "float32")
_ZEROS = Constant(0.0)

_constructions = itertools.count()

Path = tuple[str, ...]
# If set, it gets each bound layer that has a `name=`: by its path, its maker's path and that name.
named_layers: contextvars.ContextVar[dict[Path, tuple[Path, str]] | None] = contextvars.ContextVar(
    "named_layers", default=None
)


class Layer(linen.Module):
    """The base class of layers: declare fields, make children in `setup()`, compute in `__call__`.

    A layer is a `flax.linen.Module` and holds no arrays. `jf.init` makes them, and `jf.apply` or
    `jf.to_static` runs the layer on them.

    A child's keys come from the attribute that holds it. As in Paddle, `name=` does not change
    them, except in a `linen.compact` method, where there is no attribute.

    Attributes:
        compute_dtype: Such as "bfloat16", for the products of this layer and of all below it that
            name none of their own. Parameters, norms and losses stay float32.
        aliases: On the class, from Fluid's keywords to the fields that they stand for.

    Example:
        >>> class Scaled(nn.Layer):
        ...     size: int
        ...
        ...     def setup(self):
        ...         self.fc = nn.Linear(self.size, 2)
        ...         self.gain = self.create_parameter("gain", [1], nn.initializer.Constant(3.0))
        ...
        ...     def __call__(self, x):
        ...         return self.gain[0] * self.fc(x)
        >>> params, buffers = jf.init(Scaled(4), jax.random.key(0))
        >>> sorted(params)
        ['fc.bias', 'fc.weight', 'gain']
        >>> jf.apply(Scaled(4), params, buffers, jnp.ones((8, 4)))[0].shape
        (8, 2)
    """

    aliases: ClassVar[Aliases] = {}
    # Patterns of the keywords that Paddle takes, and that have no meaning here.
    _ignored: ClassVar[tuple[str, ...]] = ()
    # Whether `__init__` was written out, not made from the fields.
    _has_constructor: ClassVar[bool] = False

    _: dataclasses.KW_ONLY
    compute_dtype: DTypeLike | None = dataclasses.field(default=None, repr=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        writes_constructor = "__init__" in vars(cls)
        if writes_constructor and not cls.__module__.startswith("jaxfluid."):
            raise ArgumentTypeError(
                f"{cls.__name__} defines __init__, but a layer is a dataclass. Declare its "
                "arguments as fields (`hidden: int = 64`) and make its children in setup(). "
                + FROM_LAYER
            )
        if "forward" in vars(cls) and not any("__call__" in vars(base) for base in cls.__mro__):
            raise ArgumentTypeError(
                f"{cls.__name__} defines forward: rename it to __call__. {FROM_LAYER}"
            )
        constructor, fields = cls.__init__, set(cls.__dataclass_fields__)
        super().__init_subclass__(**kwargs)
        # A subclass with no new fields, such as linen.remat makes, is called as its base is.
        inherits = cls._has_constructor and fields == set(cls.__dataclass_fields__)
        cls._has_constructor = writes_constructor or inherits
        if writes_constructor or not inherits:
            constructor = accepting_aliases(cls)
        cls.__init__ = constructor  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        # linen runs this when the layer is made, and again when its owner adopts it.
        is_new = "_order" not in vars(self)
        if is_new and self.name and (maker := _compat.module_in_setup(self.parent)) is not None:
            object.__setattr__(self, "_named", (maker.path, self.name))
            object.__setattr__(self, "name", None)  # or linen would attach it at once, by that name
        super().__post_init__()
        if hasattr(sys.modules.get("flax.nnx"), "bridge"):
            _bridge().teach_to_nnx()
        named = named_layers.get()
        if named is not None and self.scope is not None and vars(self).get("_named"):
            named[self.path] = vars(self)["_named"]
        owners = list(_owners(self))
        if is_new:
            before = construction_order(owners[0]) if owners else ()
            object.__setattr__(self, "_order", (*before, next(_constructions)))
        if self.compute_dtype is not None:
            _check_compute_dtype(self.compute_dtype)
        elif self.scope is not None:
            # Stored, not looked up on use: a lifted transform keeps fields but drops the parent.
            dtypes = (owner.compute_dtype for owner in owners if owner.compute_dtype is not None)
            object.__setattr__(self, "compute_dtype", next(dtypes, None))

    @linen.nowrap
    def __getattr__(self, name: str) -> Any:
        _compat.set_up(self)  # It may make the attribute. Its own mistakes get no hint.
        if name in vars(self):
            return vars(self)[name]
        if name in vars(self).get("_registered", ()):
            return vars(self)["_registered"][name].value
        hint = HINTS.get(name)
        if hint is None and self.scope is None:
            hint = UNOWNED_HINT if isinstance(self.parent, linen.Module) else UNBOUND_HINT
        if hint is None:
            return super().__getattr__(name)
        raise LayerAttributeError(f"{type(self).__name__} has no attribute {name!r}. {hint}")

    @linen.nowrap
    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_registered", ()):
            vars(self)["_registered"][name].set_value(value)
            return
        if isinstance(value, UnnamedParameter):
            if value.array is None:
                value.array = self.create_parameter(
                    name, value.shape, value.initializer, value.dtype
                )
            value = value.array
        value = as_children(value)
        super().__setattr__(name, value)
        if _compat.module_in_setup(self) is None:
            return
        check_not_paddles(value, f"{type(self).__name__}.{name}")
        if type(value) in (list, dict) and not value:
            # linen would freeze it, but Paddle's models fill it with what add_sublayer returns.
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return describe(self)

    @linen.nowrap
    def clone(self, **updates: Any) -> Self:  # type: ignore[override]
        """A copy with some fields replaced, as in `model.clone(compute_dtype="bfloat16")`."""
        copy = super().clone(**updates)
        object.__setattr__(copy, "_order", construction_order(self))
        if "_named" not in vars(copy):
            object.__setattr__(copy, "_named", vars(self).get("_named"))
        return copy

    @property
    def training(self) -> bool:
        """Whether the running program is in train mode."""
        return is_training()

    @linen.nowrap
    def create_parameter(
        self,
        name: str | Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        initializer: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
        *,
        attr: Attr = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> jax.Array:
        """A trained array of `shape`. `initializer(key, shape, dtype)` is by default Xavier's.

        Paddle's form has no name, as in `self.w = self.create_parameter([2], is_bias=True)`. The
        attribute then gives the key, and only the attribute is an array. The initialiser is
        `attr`, or else `default_initializer`, or else zeros if `is_bias`.
        """
        if attr is False:
            return cast(jax.Array, None)
        label = name if isinstance(name, str) else "create_parameter"
        initializer = initializer or self._initializer(label, attr) or default_initializer
        initializer = initializer or (_ZEROS if is_bias else None)
        dtype = jnp.float32 if dtype is None else dtype
        if not isinstance(name, str) and (name is None) != (shape is None):
            sizes = cast(Sequence[int], shape if name is None else name)
            return cast(jax.Array, UnnamedParameter(sizes, initializer, dtype))
        if not isinstance(name, str) or shape is None:
            raise ArgumentTypeError(
                "create_parameter takes (name, shape, initializer), or Paddle's (shape) with the "
                "other arguments by keyword."
            )
        if not all(hasattr(size, "__index__") and size >= 0 for size in shape):
            raise ArgumentError(f"{type(self).__name__}.{name} cannot have shape {shape}.")
        make: Callable[..., PyTree] = initializer or XavierUniform()
        mesh, keys = splitting.value
        if self.scope is not None and self.has_variable("params", name):
            table: object = self.get_variable("params", name)
            if is_row_sharded(table):
                return cast(jax.Array, table)  # linen would take its padding for a wrong shape
        elif keys and ".".join((*self.path, name)) in keys:
            make = functools.partial(create_sharded, mesh, make)
        return self.param(name, make, tuple(shape), dtype)

    @linen.nowrap
    def create_weight(
        self, name: str, shape: Sequence[int], attr: Attr, default: Initializer | None = None
    ) -> jax.Array:
        """The parameter of `shape` that a `weight_attr` describes; `default` stands for None."""
        return self.create_parameter(name, shape, self._initializer(name, attr) or default)

    @linen.nowrap
    def _initializer(self, name: str, attr: Attr) -> Initializer | None:
        """The initialiser that `attr` names, or None for the default."""
        if attr is None or attr is True:
            return None
        if not callable(attr) or isinstance(attr, type):
            raise ArgumentTypeError(
                f"{type(self).__name__}.{name} needs an initialiser such as "
                f"nn.initializer.Normal(std=0.02), or None for the default, not {attr!r}."
            )
        return attr

    @linen.nowrap
    def create_optional(
        self, name: str, shape: Sequence[int], attr: Attr, default: Initializer = _ZEROS
    ) -> jax.Array | None:
        """`create_weight` for a bias or a scale, which `attr=False` leaves out."""
        return None if attr is False else self.create_weight(name, shape, attr, default)

    @linen.nowrap
    def cast(self, *arrays: PyTree) -> tuple[PyTree, ...]:
        """`arrays`, of any shapes, in `compute_dtype` if there is one. None stays None."""
        if self.compute_dtype is None:
            return arrays
        return tree_map(lambda array: jnp.asarray(array, self.compute_dtype), arrays)

    @linen.nowrap
    def create_buffer(self, name: str, make: Callable[[], ArrayLike]) -> Buffer:
        """A saved but untrained array, `make()` at first; read and write its `.value`."""
        made = self.variable(BUFFERS, name, lambda: jnp.asarray(make()))
        return Buffer(made.scope, made.collection, made.name, made.unbox)

    @linen.nowrap
    def register_buffer(
        self, name: str, tensor: ArrayLike | None, persistable: bool = True
    ) -> None:
        """In `setup()`, make the attribute `name` a buffer that starts as `tensor`.

        The attribute reads as an array, and assigning to it in a call updates the buffer. One that
        is not `persistable` is a constant with no key.
        """
        self._check_in_setup("register_buffer")
        if tensor is None or not persistable:
            setattr(self, name, None if tensor is None else jnp.asarray(tensor))
            return
        self._check_free(name)
        buffer = self.create_buffer(name, lambda: tensor)
        vars(self).setdefault("_registered", {})[name] = buffer

    @linen.nowrap
    def add_sublayer(self, name: str, sublayer: Any) -> Any:
        """In `setup()`, make `sublayer` the attribute `name`, and return it."""
        self._check_in_setup("add_sublayer")
        self._check_free(name)
        setattr(self, name, sublayer)
        return vars(self)[name]

    @linen.nowrap
    def add_parameter(self, name: str, parameter: jax.Array | None) -> jax.Array | None:
        """In `setup()`, make what `create_parameter` gave the attribute `name`, and return it."""
        self._check_in_setup("add_parameter")
        is_new = parameter is None or isinstance(parameter, UnnamedParameter)
        if not is_new and not self.has_variable("params", name):
            raise ArgumentError(
                f"add_parameter({name!r}, ...) needs what self.create_parameter(shape) or "
                f"self.create_parameter({name!r}, shape) returns. For a starting value, give that "
                f"default_initializer=nn.initializer.Assign(value). {FROM_LAYER}"
            )
        setattr(self, name, parameter)
        return vars(self)[name]

    @linen.nowrap
    def _check_in_setup(self, method: str) -> None:
        if _compat.module_in_setup(self) is None:
            kind = type(self).__name__
            raise ArgumentError(
                f"{kind}.{method} works only in the setup() of that {kind}, since a layer does not "
                f"change once it is made. Call it there, or subclass {kind}. {FROM_LAYER}"
            )

    @linen.nowrap
    def _check_free(self, name: str) -> None:
        if (
            name in vars(self)
            or name in vars(self).get("_registered", ())
            or hasattr(type(self), name)
        ):
            raise ArgumentError(
                f"{type(self).__name__} already has an attribute {name!r}. Choose another name."
            )

    @linen.nowrap
    def next_key(self) -> jax.Array:
        """A fresh random key, derived from the `key=` of the running call."""
        if self.scope is None:
            raise ArgumentError(
                f"{type(self).__name__} draws random numbers, but is not part of a running model. "
                f"Make it in the model's setup(), or use F.dropout with a key. {HOW_TO_RUN}"
            )
        if not self.has_rng("dropout"):
            where = ".".join(self.path) or "the model"
            raise ArgumentError(
                f"{type(self).__name__} ({where}) draws random numbers, but the call has no key. "
                "Pass key=jax.random.key(0), or run in eval mode."
            )
        return self.make_rng("dropout")

    @linen.nowrap
    def make_rng(self, name: str = "params") -> jax.Array:
        """linen's, but with a counter that may be traced.

        So a captured branch or loop draws exactly the numbers that eager execution does.
        """
        if self.scope is None or not self.scope.has_rng(name):
            return super().make_rng(name) if name == "params" else self.make_rng()
        counts = _compat.draw_counts(self.scope)
        counts[name] += 1
        return jax.random.fold_in(_compat.stream_key(self.scope, name), counts[name])

    @linen.nowrap
    def sparse_tables(self) -> Sequence[str]:
        """The names of this layer's own parameters that it reads with sparse lookups."""
        return ()


def as_children(value: Any) -> Any:
    """`value`, with a layer in place of each NNX or Equinox module."""
    may_have_any = "flax.nnx" in sys.modules or "equinox" in sys.modules
    return _bridge().as_children(value) if may_have_any else value


def _bridge() -> Any:
    return importlib.import_module("jaxfluid.nn._bridge")  # which needs `Layer`


def options_of(layer: Layer, kind: type[Layer]) -> dict[str, Any]:
    """The fields that `kind` adds to `Layer`, for a function that takes the same keywords."""
    names = (field.name for field in dataclasses.fields(kind))
    return {name: getattr(layer, name) for name in names if name not in Layer.__dataclass_fields__}


def construction_order(layer: Layer) -> tuple[int, ...]:
    """A key that sorts the layers of one bound model as Paddle would have constructed them.

    `setup()` is lazy, so a layer's place is that of the layer that made it, then its own count.
    """
    return vars(layer)["_order"]


def _owners(module: linen.Module) -> Iterator[Layer]:
    """The layers above `module`, nearest first."""
    while isinstance(module.parent, linen.Module):
        module = module.parent
        if isinstance(module, Layer):
            yield module


def _check_compute_dtype(dtype: object) -> None:
    if getattr(dtype, "__name__", str(dtype)) not in _COMPUTE_DTYPES:
        raise ArgumentError(f"compute_dtype must be one of {_COMPUTE_DTYPES}, not {dtype!r}.")


class Spatial(Layer):
    """The base of layers made for `rank` spatial axes, as in `class Conv2D(_Conv, rank=2)`."""

    rank: ClassVar[int]

    def __init_subclass__(cls, rank: int | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if rank is not None:
            cls.rank = rank


class FunctionLayer(Layer):
    """The base of layers that hold only the keywords of a `function`, as their fields."""

    _function: ClassVar[Callable[..., jax.Array]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls._function = lambda layer, *inputs: function(*inputs, **options_of(layer, cls))
