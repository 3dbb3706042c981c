"""Everything that training changes, as one pytree."""

import dataclasses
import math
from collections.abc import Collection, Mapping

import flax.struct
import jax
import jax.numpy as jnp
import optax

from jaxfluid._inputs import check_integers, check_key
from jaxfluid._pytrees import PyTree
from jaxfluid._repr import counted, outline
from jaxfluid.errors import ArgumentTypeError
from jaxfluid.nn import StateDict
from jaxfluid.optimizer import averaged_params
from jaxfluid.sharding import Layout, MeshLike, as_layout, is_row_sharded, pad_like, unpad


class TrainState(flax.struct.PyTreeNode):
    """Everything that training changes, as one pytree; change it with `replace`.

    Attributes:
        params: The trained arrays, as from `jf.init`.
        buffers: The other arrays of the model.
        opt_state: The optimizer's state, with its schedule.
        key: One random key, which each step splits.
        step: The number of steps taken, as an int32 scalar.

    Example:
        >>> params, buffers = jf.init(nn.Linear(4, 2), jax.random.key(0))
        >>> state = jf.TrainState.create(params, buffers, jf.optimizer.SGD(0.1), jax.random.key(1))
        >>> int(state.step), sorted(state.params)
        (0, ['bias', 'weight'])
    """

    params: StateDict
    buffers: StateDict
    opt_state: optax.OptState
    key: jax.Array
    step: jax.Array

    def __repr__(self) -> str:
        trees = {"params": self.params, "buffers": self.buffers, "opt_state": self.opt_state}
        if not (isinstance(self.step, int) or _is_array(self.step)):  # such as a tree of shardings
            fields = (f"{f.name}={getattr(self, f.name)!r}" for f in dataclasses.fields(self))
            return f"TrainState({', '.join(fields)})"
        if was_donated(self):
            title = "TrainState that was donated to a step"
        elif isinstance(self.step, jax.core.Tracer | jax.ShapeDtypeStruct):
            title = "TrainState of abstract arrays"
        else:
            title = f"TrainState at step {self.step}"
        return outline(title, ((name, _sizes(tree)) for name, tree in trees.items()))

    def averaged(self) -> "TrainState":
        """This state with the average of `jf.optimizer.averaged` as its `params`.

        It is for evaluating and exporting. Go on training from the original.
        """
        params = averaged_params(self.opt_state, self.params)
        # With no mass, the average of the new state is its own weights.
        opt_state = self.opt_state._replace(mass=0 * self.opt_state.mass)
        return self.replace(params=params, opt_state=opt_state)

    @classmethod
    def create(
        cls,
        params: Mapping[str, PyTree],
        buffers: Mapping[str, PyTree],
        optimizer: optax.GradientTransformation,
        key: jax.Array,
        *,
        copy: bool = True,
        mesh: MeshLike = None,
        tables: Collection[str] = (),
    ) -> "TrainState":
        """The state at step 0.

        Args:
            params: The trained arrays, as from `jf.init`.
            buffers: The other arrays of the model.
            optimizer: Any optax transform, which makes `opt_state`.
            key: The source of the steps' random numbers.
            copy: A step donates its state, so the arrays are copied. With False, for huge tables,
                the first step deletes the caller's JAX arrays instead.
            mesh: The devices: by default those that `jf.init` put `params` on, or else all. The
                moments of a sharded table are made shard by shard.
            tables: The keys of sparse tables that come from elsewhere, such as a file, and that
                `mesh` may shard.
        """
        check_optimizer(optimizer)
        check_integers(params, "params")
        check_integers(buffers, "buffers")
        layout = as_layout(mesh, like=params)
        leaves = jax.tree.leaves((params, buffers, key))
        if not (layout.is_trivial or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)):
            given = set(map(id, leaves)) if copy else set()
            split = layout._tables_to_split(params, tables)
            params = layout._place_split(dict(params), split)
            rest = layout._place_split((dict(buffers), check_key(key), jnp.int32(0)), {})
            moments = _placed_moments(optimizer, params, layout, split)
            return _unshare(cls(params, rest[0], moments, *rest[1:]), given | {id(key)})
        own = _copy if copy else jnp.asarray
        params, buffers = jax.tree.map(own, (dict(params), dict(buffers)))
        state = cls(
            params, buffers, optimizer.init(params), jnp.array(check_key(key)), jnp.int32(0)
        )
        return _unshare(state)


def check_optimizer(optimizer: object) -> None:
    """Refuses what is no optax transform."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ArgumentTypeError(
            f"optimizer must be an optax transform such as jf.optimizer.Adam(), not {optimizer!r}."
        )


def was_donated(state: TrainState) -> bool:
    """Whether a step has taken the memory of `state`."""
    step = state.step
    return (
        isinstance(step, jax.Array) and not isinstance(step, jax.core.Tracer) and step.is_deleted()
    )


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _sizes(tree: PyTree) -> str:
    from rich.filesize import decimal  # here, so that training alone does not load rich

    arrays = list(filter(_is_array, jax.tree.leaves(tree, is_row_sharded)))
    if not arrays:
        return "no arrays"
    values = sum(math.prod(array.shape) for array in arrays)
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    return f"{counted(len(arrays), 'array')}, {counted(values, 'value')}, {decimal(size)}"


def _copy(value: jax.typing.ArrayLike) -> jax.Array:
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return jax.device_put(value, may_alias=False)  # jnp.array would compile for each shape
    return jnp.array(value)


def _placed_moments(
    optimizer: optax.GradientTransformation,
    params: StateDict,
    layout: Layout,
    split: Mapping[str, tuple[int, ...]],
) -> optax.OptState:
    def init(params: StateDict) -> optax.OptState:
        return optimizer.init(unpad(params))

    template = layout._place_split(jax.eval_shape(init, params), split)

    def create(params: StateDict) -> optax.OptState:
        return pad_like(template, init(params))

    return jax.jit(create, out_shardings=layout.shardings(template))(params)


def _unshare(state: TrainState, kept: Collection[int] = ()) -> TrainState:
    """Copy any array that appears twice, since XLA cannot take one buffer as two donations.

    The arrays with the ids `kept` are copied too.
    """
    seen = set(kept)

    def unique(leaf: object) -> object:
        if isinstance(leaf, jax.Array) and id(leaf) in seen:
            return jnp.array(leaf)
        seen.add(id(leaf))
        return leaf

    return jax.tree.map(unique, state)
