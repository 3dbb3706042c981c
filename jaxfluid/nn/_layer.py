"""`Layer`, the base class of layers, with its Fluid keywords and its hints for Paddle's methods."""

import contextvars
import dataclasses
import difflib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfluid import _compat
from jaxfluid._pytrees import PyTree, tree_map
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidError
from jaxfluid.nn._model import is_training
from jaxfluid.nn._structure import describe
from jaxfluid.nn.initializer import Constant, Initializer, XavierUniform, create_sharded, splitting
from jaxfluid.sharding import is_row_sharded

# A `weight_attr` or `bias_attr`: an initialiser, None or True for the default, False for no array.
Attr = Initializer | bool | None

# From Fluid's keyword to a field, or to the several fields that its items stand for.
Aliases = Mapping[str, str | tuple[str, ...]]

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


# What to write in place of Paddle's calls on a layer that holds its arrays and its mode.
_HOW_TO_RUN = (
    "Run it with jf.apply(model, params, buffers, x) or jf.to_static(model)(params, buffers, x). "
    "Inside loss_fn(net, *batch), use net, not the model."
)

_MODE = (
    "A layer has no mode of its own. Pass training=True or False to jf.apply, or call the "
    "program that jf.to_static(model).train() or .eval() returns."
)
_READ = (
    "A layer holds no arrays. They are in params, buffers = jf.init(model, key), or in a "
    "TrainState's fields of those names, and params | buffers is the state dict."
)
_LOAD = "A layer holds no arrays. Write params, buffers = jf.from_state_dict(model, state_dict)."
_TRAIN = (
    "A layer holds no arrays, and an optimizer is made without them. They are in params, buffers "
    "= jf.init(model, key); train them with jf.TrainState.create and jf.minimize."
)

_HINTS = {
    **dict.fromkeys(("train", "eval"), _MODE),
    **dict.fromkeys(("state_dict", "named_parameters", "buffers", "named_buffers"), _READ),
    **dict.fromkeys(("set_state_dict", "load_state_dict", "set_dict", "load_dict"), _LOAD),
    **dict.fromkeys(("parameters", "clear_gradients"), _TRAIN),
    "forward": f"A layer computes in __call__. {_HOW_TO_RUN}",
}
_UNBOUND_HINT = (
    f"If setup() makes it, it exists only while the model runs on its arrays. {_HOW_TO_RUN}"
)


class LayerAttributeError(JaxfluidError, AttributeError):
    """A layer lacks an attribute, or has it only while it runs."""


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

    _: dataclasses.KW_ONLY
    compute_dtype: DTypeLike | None = dataclasses.field(default=None, repr=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "__init__" in vars(cls) and not cls.__module__.startswith("jaxfluid."):
            raise ArgumentTypeError(
                f"{cls.__name__} defines __init__, but a layer is a dataclass. Declare its "
                "arguments as fields (`hidden: int = 64`) and make its children in setup()."
            )
        if "forward" in vars(cls) and not any("__call__" in vars(base) for base in cls.__mro__):
            raise ArgumentTypeError(f"{cls.__name__} defines forward: rename it to __call__.")
        super().__init_subclass__(**kwargs)
        cls.__init__ = _accepting_aliases(cls)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        # linen runs this when the layer is made, and again when its owner adopts it.
        is_new = "_order" not in vars(self)
        if is_new and self.name and (maker := _compat.module_in_setup(self.parent)) is not None:
            object.__setattr__(self, "_named", (maker.path, self.name))
            object.__setattr__(self, "name", None)  # or linen would attach it at once, by that name
        super().__post_init__()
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
        if (hint := _HINTS.get(name, _UNBOUND_HINT if self.scope is None else None)) is None:
            return super().__getattr__(name)
        _compat.set_up(self)  # It may make the attribute. Its own mistakes get no hint.
        if name in vars(self):
            return vars(self)[name]
        raise LayerAttributeError(f"{type(self).__name__} has no attribute {name!r}. {hint}")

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
        name: str,
        shape: Sequence[int],
        initializer: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> jax.Array:
        """A trained array of `shape`. `initializer(key, shape, dtype)` is by default Xavier's."""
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
    def create_buffer(self, name: str, make: Callable[[], ArrayLike]) -> linen.Variable:
        """A saved but untrained array, `make()` at first; read and write its `.value`."""
        return self.variable(BUFFERS, name, lambda: jnp.asarray(make()))

    @linen.nowrap
    def next_key(self) -> jax.Array:
        """A fresh random key, derived from the `key=` of the running call."""
        if self.scope is None:
            raise ArgumentError(
                f"{type(self).__name__} draws random numbers, but is not part of a running model. "
                f"Make it in the model's setup(), or use F.dropout with a key. {_HOW_TO_RUN}"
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


# Fluid's spellings of a layer's keyword arguments.


def _accepting_aliases(cls: Any) -> Callable[..., None]:
    """The constructor of the dataclass `cls`, also taking the `aliases` of it and of its bases."""
    init = cls.__init__
    # linen would take two surplus positional arguments as its own `parent` and `name`.
    parameters = [
        p.replace(kind=p.KEYWORD_ONLY) if p.name in ("parent", "name") else p
        for p in list(inspect.signature(init).parameters.values())[1:]
    ]
    parameters.sort(key=lambda p: p.kind)
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    known = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}.union(
        positional, (field.name for field in dataclasses.fields(cls) if field.init)
    )

    def check_binding(args: Sequence[object], kwargs: dict[str, object]) -> None:
        try:
            inspect.Signature(parameters).bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(
                f"Cannot make {cls.__name__}: {error}. By position it takes "
                f"({', '.join(positional)}); pass any other argument, and any in Fluid's form, "
                "by keyword."
            ) from None

    @functools.wraps(init)
    def __init__(self: Layer, /, *args: object, **kwargs: object) -> None:
        if not known.issuperset(kwargs):
            kwargs = _translated(cls, known, positional[: len(args)], kwargs)
        if len(args) > len(positional):
            check_binding(args, kwargs)
        try:
            init(self, *args, **kwargs)
        except TypeError:
            check_binding(args, kwargs)
            raise

    return __init__


def _translated(
    cls: type, known: set[str], by_position: Sequence[str], kwargs: dict[str, object]
) -> dict[str, object]:
    aliases: dict[str, str | tuple[str, ...]] = {}
    for base in reversed(cls.__mro__):
        aliases.update(vars(base).get("aliases", {}))
    spelling = {field: field for field in by_position}
    fields = {}
    for keyword, value in kwargs.items():
        if keyword in known:
            given = {keyword: value}
        elif keyword in aliases:
            given = _spread(cls, keyword, aliases[keyword], value)
        elif keyword == "dtype" and aliases:
            _check_dtype(cls, value)
            continue
        else:
            choices = sorted(known.union(aliases) - {"parent", "children"})
            near = difflib.get_close_matches(keyword, choices, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(choices)}."
            raise ArgumentTypeError(f"{cls.__name__} has no argument {keyword!r}. {hint}")
        for field in given:
            if field in spelling:
                raise ArgumentTypeError(
                    f"{cls.__name__} got both {spelling[field]} and {keyword}, which are two "
                    "spellings of one argument. Pass only one."
                )
            spelling[field] = keyword
        fields.update(given)
    return fields


def _spread(
    cls: type, keyword: str, target: str | tuple[str, ...], value: Any
) -> dict[str, object]:
    if isinstance(target, str):
        return {target: value}
    if np.shape(value) != (len(target),):
        raise ArgumentError(
            f"The {keyword} of {cls.__name__} must be [{', '.join(target)}], not {value!r}."
        )
    return dict(zip(target, value, strict=True))


def _check_dtype(cls: type, dtype: object) -> None:
    if dtype not in ("float32", np.float32):
        raise ArgumentError(
            f"{cls.__name__} got dtype={dtype!r}, but parameters are float32. To compute in "
            "another type, give the model compute_dtype."
        )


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
