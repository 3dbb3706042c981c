"""Layers that hold others, under Paddle's keys "0", "1", ..."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import flax.linen as linen
import jax

from jaxfluid._pytrees import PyTree
from jaxfluid.errors import ArgumentError, ArgumentTypeError
from jaxfluid.nn._layer import Layer
from jaxfluid.nn._model import find_model
from jaxfluid.nn.initializer import Initializer


@dataclasses.dataclass(frozen=True)
class Children:
    """Opaque to linen, which would otherwise adopt the layers as "layers_0", "layers_1"."""

    named: tuple[tuple[str, Any], ...]


def hold(layers: Sequence[object]) -> Children:
    """`layers`, or `(name, layer)` pairs, as the field of a container."""
    named: list[tuple[str, Any]] = []
    for position, item in enumerate(layers):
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
        for name, layer in self.children.named:
            setattr(self, name, layer)

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return getattr(self, index if isinstance(index, str) else self.children.named[index][0])

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self, name) for name, _ in self.children.named])

    def __len__(self) -> int:
        return len(self.children.named)


class Sequential(_Container):
    """Call layers, functions or `(name, layer)` pairs in order, each on the last one's result.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), F.relu, ("head", nn.Linear(8, 2)))
        >>> list(jf.init(model, jax.random.key(0))[0])
        ['0.weight', '0.bias', 'head.weight', 'head.bias']
    """

    def __init__(
        self, *layers: object, children: Children | None = None, **module_args: Any
    ) -> None:
        # `children` is how linen's clone() passes the layers back in.
        _Container.__init__(self, children or hold(layers), **module_args)

    def __call__(self, x: PyTree) -> PyTree:
        for layer in self:
            x = layer(x)
        return x


class LayerList(_Container):
    """Layers to index or loop over, under the keys "0", "1", ...

    A plain list assigned in `setup()` works too, but has linen's keys "blocks_0", "blocks_1".
    """

    def __init__(
        self, sublayers: Iterable[object] = (), *, children: Children | None = None, **args: Any
    ) -> None:
        _Container.__init__(self, children or hold(list(sublayers)), **args)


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
