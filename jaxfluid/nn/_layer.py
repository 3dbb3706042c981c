"""The base class of layers, and the train/eval mode that they read."""

import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, cast

import flax.linen as linen
import jax
import jax.numpy as jnp

from jaxfluid import _compat
from jaxfluid._pytrees import tree_map
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._habits import ADVICE, HOW_TO_RUN, UNBOUND, LayerAttributeError
from jaxfluid.nn._keywords import Aliases, accepting_aliases
from jaxfluid.nn._repr import describe
from jaxfluid.nn._tables import create_sharded, splitting
from jaxfluid.nn.initializer import Constant, Initializer, XavierUniform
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

# JAX keys its trace caches on this, so a nested jit or scan never reuses the other mode's trace.
# It is None outside any model or program.
training_mode = jax.make_user_context(default_value=None)


def is_training() -> bool:
    """Whether the running program is in train mode; for stock linen modules to read."""
    return bool(training_mode.value)


class Layer(linen.Module):
    """A `flax.linen.Module`: declare fields, make children in `setup()`, compute in `__call__`.

    A layer holds no arrays. `jf.init` makes them and `jf.apply` or `jf.to_static` runs it.
    A child's keys come from the attribute that holds it. As in Paddle, `name=` does not change
    them, except in a `linen.compact` method, where there is no attribute.

    Attributes:
        compute_dtype: such as "bfloat16", for the products of this layer and of all below it that
            name none of their own. Parameters, norms and losses stay float32.
        aliases: on the class, from Fluid's keywords to the fields that they stand for.
    """

    aliases: ClassVar[Aliases] = {}

    _: dataclasses.KW_ONLY
    compute_dtype: Any = dataclasses.field(default=None, repr=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "__init__" in vars(cls) and not cls.__module__.startswith("jaxfluid."):
            raise ArgumentTypeError(
                f"{cls.__name__} defines __init__, but a layer is a dataclass. Declare its "
                "arguments as fields (`hidden: int = 64`) and make its children in setup()."
            )
        if "forward" in vars(cls) and not any("__call__" in vars(base) for base in cls.__mro__):
            raise ArgumentTypeError(f"{cls.__name__} defines forward: rename it to __call__.")
        super().__init_subclass__(**kwargs)
        cls.__init__ = accepting_aliases(cls)  # type: ignore[method-assign]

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
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            advice = ADVICE.get(name, UNBOUND if self.scope is None else None)
            # The lookup runs setup(), whose own mistakes are about other names.
            if advice is None or f'"{name}"' not in str(error):
                raise
        raise LayerAttributeError(f"{type(self).__name__} has no attribute {name!r}. {advice}")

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
        dtype: Any = jnp.float32,
    ) -> jax.Array:
        """A trained array of `shape`. `initializer(key, shape, dtype)` is by default Xavier's."""
        if not all(map(_is_index, shape)):
            raise ArgumentError(f"{type(self).__name__}.{name} cannot have shape {shape}.")
        make: Callable[..., Any] = initializer or XavierUniform()
        mesh, keys = splitting.value
        if self.scope is not None and self.has_variable("params", name):
            table: Any = self.get_variable("params", name)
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
    def cast(self, *arrays: Any) -> tuple[Any, ...]:
        """`arrays`, of any shapes, in `compute_dtype` if there is one. None stays None."""
        if self.compute_dtype is None:
            return arrays
        return tree_map(lambda array: jnp.asarray(array, self.compute_dtype), arrays)

    @linen.nowrap
    def create_buffer(self, name: str, make: Callable[[], Any]) -> linen.Variable:
        """A saved but untrained array, `make()` at first; read and write its `.value`."""
        return self.variable(BUFFERS, name, lambda: jnp.asarray(make()))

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


def _check_compute_dtype(dtype: Any) -> None:
    if getattr(dtype, "__name__", str(dtype)) not in _COMPUTE_DTYPES:
        raise ArgumentError(f"compute_dtype must be one of {_COMPUTE_DTYPES}, not {dtype!r}.")


def _is_index(size: Any) -> bool:
    return hasattr(size, "__index__") and size >= 0
