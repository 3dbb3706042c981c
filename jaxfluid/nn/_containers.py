"""Layers that hold others, under Paddle's keys "0", "1", ..."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import flax.linen as linen
import jax

from jaxfluid import _compat
from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._idioms import FROM_LAYER, LayerAttributeError, check_not_paddles, running_setup
from jaxfluid.nn._layer import Layer, as_children
from jaxfluid.nn._model import find_model
from jaxfluid.nn._structure import is_describing
from jaxfluid.nn.initializer import Initializer

Pairs = Mapping[str, object] | Iterable[tuple[str, object]]


class MissingChildError(LayerAttributeError, KeyError):
    """A container has no child of that name."""

    __str__ = Exception.__str__  # KeyError's would quote the message


@dataclasses.dataclass(frozen=True)
class Children:
    """Opaque to linen, which would otherwise adopt the layers as "layers_0", "layers_1"."""

    named: tuple[tuple[str, Any], ...]


def hold(layers: Sequence[object]) -> Children:
    """`layers`, or `(name, layer)` pairs, as the field of a container."""
    named: list[tuple[str, Any]] = []
    for position, item in enumerate(map(as_children, layers)):
        name, layer = (
            item if isinstance(item, tuple | list) and len(item) == 2 else (position, item)
        )
        usable = isinstance(layer, linen.Module) or (callable(layer) and not inspect.isclass(layer))
        if not usable or not isinstance(name, int | str):
            raise ArgumentTypeError(
                f"Child {position} must be a layer, a function or a (name, layer) pair, not "
                f"{item!r}. To pass a list of layers, unpack it: Sequential(*layers)."
            )
        if find_model(getattr(layer, "model", None)) and hasattr(layer, "jaxpr"):
            raise ArgumentTypeError(
                f"Child {position} is a program, whose weights would be left out. "
                "Pass its layer, program.model."
            )
        check_not_paddles(layer, f"Child {position}")
        if str(name) in dict(named):
            raise ArgumentError(f"Two children are named {str(name)!r}. Rename one.")
        if isinstance(layer, linen.Module) and layer.scope is None:
            # Made in a setup() but not assigned there. Without a parent it is copied on adoption,
            # so that each clone of the container binds a child of its own.
            object.__setattr__(layer, "parent", None)
        named.append((str(name), layer))
    return Children(tuple(named))


class _Container(Layer):
    children: Children = dataclasses.field(repr=False)

    def setup(self) -> None:
        self._attach()

    @linen.nowrap
    def __len__(self) -> int:
        return len(self._pairs())

    @linen.nowrap
    def clone(self, **updates: Any) -> Self:  # type: ignore[override]
        """A copy with some fields replaced. Running a model copies it too."""
        if not is_describing():
            # The copy, and what was compiled from it, would miss a later change. By identity,
            # so that a deepcopy may change again.
            object.__setattr__(self, "_in_use", id(self))
        return super().clone(**updates)

    @linen.nowrap
    def add_sublayer(self, name: str, sublayer: Any) -> Any:
        """Put `sublayer` under the key `name`, in place of any that is there, and return it."""
        self._replace(list((dict(self._pairs()) | {str(name): sublayer}).items()))
        return self._child(str(name))

    @linen.nowrap
    def _pairs(self) -> tuple[tuple[str, Any], ...]:
        """The names, and the children as they were given."""
        if type(self).setup is not _Container.setup:
            _compat.set_up(self)  # a subclass's may add some
        return vars(self).get("_grown", self.children).named

    @linen.nowrap
    def _attach(self) -> None:
        """Make attributes of the children that are not yet, which gives them their keys."""
        attached = vars(self).setdefault("_attached", set())
        for name, layer in self._pairs():
            if name not in attached:
                setattr(self, name, layer)
                attached.add(name)

    @linen.nowrap
    def _child(self, name: str) -> Any:
        """The child `name`: with its arrays, if the container is part of a running model."""
        held = dict(self._pairs())
        if self.scope is not None:
            _compat.set_up(self)
            if name in vars(self) or name in held:
                return getattr(self, name)
        if name not in held:
            raise MissingChildError(f"{type(self).__name__} has no {name!r}. It has {list(held)}.")
        return held[name]

    @linen.nowrap
    def _layers(self) -> list[Any]:
        return [self._child(name) for name, _ in self._pairs()]

    @linen.nowrap
    def _replace(self, items: Sequence[object]) -> None:
        """Hold `items` from now on."""
        kind = type(self).__name__
        is_used = vars(self).get("_in_use") == id(self)
        if is_used or not (self.scope is None or self._is_being_made()):
            raise ArgumentError(
                f"This {kind} is in use, and can no longer change. Fill it in the setup() that "
                f"makes it, or before the model first runs; or make a new {kind}. {FROM_LAYER}"
            )
        before, after = dict(self._pairs()), hold(items)
        kept = dict(after.named)
        if any(kept.get(name) is not before[name] for name in vars(self).get("_attached", ())):
            raise ArgumentError(
                f"The layers of this {kind} got their keys when one was read, so it can now only "
                f"grow at the end. Insert, replace and remove first. {FROM_LAYER}"
            )
        # A lifted transform copies the fields and runs setup() again, which would add them twice.
        is_own = running_setup() is self
        object.__setattr__(self, "_grown" if is_own else "children", after)
        if is_own or "_attached" in vars(self):
            _Container.setup(self)  # linen adopts a child only in a method of that name

    @linen.nowrap
    def _is_being_made(self) -> bool:
        """Whether the running `setup()` made this container, and so repeats each change to it."""
        maker, module = running_setup(), self
        if maker is self or "_grown" in vars(self):  # a subclass's, which alone may change it
            return maker is self
        while isinstance(module.parent, linen.Module):
            if module.parent is maker:
                return module.name not in module.parent.__dataclass_fields__
            module = module.parent  # type: ignore[assignment]
            if _compat.is_lifted(type(module)):
                break
        return False


class _List(_Container):
    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            is_running = self.scope is not None or isinstance(self, SequentialSlice)
            calling = SequentialSlice if is_running else Sequential
            kind = calling if isinstance(self, Sequential) else LayerList
            # With no parent, so that a call may make it. The layers keep their own arrays.
            dtype = None if is_running else self.compute_dtype
            return kind(children=hold(self._layers()[index]), compute_dtype=dtype, parent=None)
        return self._child(self._name(index))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers())

    @linen.nowrap
    def __setitem__(self, index: int | str, sublayer: object) -> None:
        self._replace(list((dict(self._pairs()) | {self._name(index): sublayer}).items()))

    @linen.nowrap
    def __iadd__(self, sublayers: Iterable[object]) -> Self:
        return self.extend(sublayers)

    @linen.nowrap
    def append(self, sublayer: object) -> Self:
        """Add a layer at the end."""
        return self.extend([sublayer])

    @linen.nowrap
    def extend(self, sublayers: Iterable[object]) -> Self:
        """Add layers at the end."""
        self._replace([*self._pairs(), *sublayers])
        return self

    @linen.nowrap
    def insert(self, index: int, sublayer: object) -> Self:
        """Add a layer before the one at `index`. Those that have numbers for keys move up."""
        if not -len(self) <= index <= len(self):
            raise ArgumentError(f"Cannot insert at {index} among {len(self)} layers.")
        items: list[object] = [x if name.isdigit() else (name, x) for name, x in self._pairs()]
        items.insert(index, sublayer)
        self._replace(items)
        return self

    @linen.nowrap
    def _name(self, index: int | str) -> str:
        return index if isinstance(index, str) else self._pairs()[index][0]


class Sequential(_List):
    """Call layers, functions or `(name, layer)` pairs in order, each on the last one's result.

    A slice is a `Sequential` of the same layers. It grows as a `LayerList` does.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), F.relu, ("head", nn.Linear(8, 2)))
        >>> list(jf.init(model, jax.random.key(0))[0])
        ['0.weight', '0.bias', 'head.weight', 'head.bias']
    """

    def __init__(
        self, *layers: object, children: Children | None = None, **module_args: Any
    ) -> None:
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            layers = tuple(layers[0].items())
        # `children` is how linen's clone() passes the layers back in.
        _Container.__init__(self, children or hold(layers), **module_args)

    def __call__(self, x: PyTree) -> PyTree:
        for layer in self:
            x = layer(x)
        return x


class SequentialSlice(Sequential):
    """Some layers of a running `Sequential`. It has no path, so linen must not see it called."""

    @linen.nowrap
    def __call__(self, x: PyTree) -> PyTree:
        for layer in self:
            x = layer(x)
        return x


class LayerList(_List):
    """Layers to index or loop over, under the keys "0", "1", ...

    It can change in the `setup()` that makes it, or until the model first runs. A plain list
    assigned in `setup()` works too, but has linen's keys "blocks_0", "blocks_1".
    """

    def __init__(
        self,
        sublayers: Iterable[object] | None = (),
        *,
        children: Children | None = None,
        **args: Any,
    ) -> None:
        layers = [] if sublayers is None else list(sublayers)
        _Container.__init__(self, children or hold(layers), **args)

    @linen.nowrap
    def __add__(self, other: Iterable[object]) -> "LayerList":
        return LayerList([*self, *other], parent=None)

    @linen.nowrap
    def __radd__(self, other: Iterable[object]) -> "LayerList":
        return LayerList([*other, *self], parent=None)


class LayerDict(_Container):
    """Layers under their own names as keys, in order. It can change when a `LayerList` can.

    Example:
        >>> heads = nn.LayerDict({"age": nn.Linear(4, 1), "city": nn.Linear(4, 9)})
        >>> list(jf.init(heads, jax.random.key(0))[0])
        ['age.weight', 'age.bias', 'city.weight', 'city.bias']
    """

    def __init__(
        self, sublayers: Pairs | None = None, *, children: Children | None = None, **args: Any
    ) -> None:
        layers = {} if sublayers is None else _by_name(sublayers)
        _Container.__init__(self, children or hold(list(layers.items())), **args)

    def __getitem__(self, key: str) -> Any:
        return self._child(str(key))

    @linen.nowrap
    def __setitem__(self, key: str, sublayer: object) -> None:
        LayerDict.update(self, {key: sublayer})

    @linen.nowrap
    def __delitem__(self, key: str) -> None:
        layers = dict(self._pairs())
        del layers[str(key)]
        self._replace(list(layers.items()))

    @linen.nowrap
    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    @linen.nowrap
    def __contains__(self, key: object) -> bool:
        return str(key) in dict(self._pairs())

    @linen.nowrap
    def keys(self) -> list[str]:
        """The names."""
        return [name for name, _ in self._pairs()]

    @linen.nowrap
    def values(self) -> list[Any]:
        """The layers."""
        return self._layers()

    @linen.nowrap
    def items(self) -> list[tuple[str, Any]]:
        """The `(name, layer)` pairs."""
        return list(zip(self.keys(), self._layers(), strict=True))

    @linen.nowrap
    def update(self, sublayers: Pairs) -> None:
        """Add the layers of a dict or of `(name, layer)` pairs, replacing any so named."""
        self._replace(list((dict(self._pairs()) | _by_name(sublayers)).items()))

    @linen.nowrap
    def pop(self, key: str) -> Any:
        """Remove a layer, and return it."""
        layer = dict(self._pairs())[str(key)]
        del self[key]
        return layer

    @linen.nowrap
    def clear(self) -> None:
        """Remove every layer."""
        self._replace([])


def _by_name(sublayers: Pairs) -> dict[str, object]:
    try:
        layers = {str(name): layer for name, layer in dict(sublayers).items()}
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            "LayerDict takes a dict of layers, or (name, layer) pairs. For layers without names, "
            "use nn.LayerList."
        ) from None
    # A child is also an attribute, and would hide these.
    needed = {"keys", "values", "items", "scope", "path", "setup", "clone", "training", "variables"}
    if taken := sorted(layers.keys() & (needed | LayerDict.__dataclass_fields__.keys())):
        raise ArgumentError(f"LayerDict needs the names {taken} for itself. Choose other keys.")
    return layers


class ParameterList(Layer):
    """Parameters of the given shapes, under the keys "0", "1", ...; calling it returns them."""

    shapes: Sequence[Sequence[int]]
    initializer: Initializer | None = None

    def setup(self) -> None:
        self.values = [
            self.create_parameter(str(position), shape, self.initializer)
            for position, shape in enumerate(self.shapes)
        ]

    def __call__(self) -> Sequence[jax.Array]:
        return self.values
