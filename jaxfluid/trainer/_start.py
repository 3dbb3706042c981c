"""The first `TrainState` of a run, built without ever holding two copies of it."""

import contextlib
import functools
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from jaxfluid import checkpoint, nn, paddle
from jaxfluid._inputs import check_integers
from jaxfluid._pytrees import PyTree
from jaxfluid._storage import Location
from jaxfluid.data import Batch, Loader
from jaxfluid.errors import ArgumentError, ArgumentTypeError, JaxfluidWarning, NotFoundError
from jaxfluid.io import load_persistables
from jaxfluid.nn import NEEDS_VALUES, StateDict, key_upgrades, rename_keys
from jaxfluid.optimizer import (
    Origin,
    adopt_state,
    is_schedule,
    map_schedules,
    schedules_in,
    with_injections_of,
    without_average,
)
from jaxfluid.sharding import Layout, is_row_sharded, shard_rows
from jaxfluid.trainer._outputs import metadata_of
from jaxfluid.training import Loss, TrainState

Weights = tuple[StateDict, StateDict]  # params, buffers
_Array = jax.Array | np.ndarray


@dataclass(frozen=True)
class StateBuilder:
    """The ways to begin a run. `given`, `opt_state` and `example_inputs` are the user's, if any."""

    loss: Loss
    optimizer: optax.GradientTransformation
    loader: Loader
    layout: Layout
    seed: int
    given: Weights | None
    opt_state: optax.OptState | None
    example_inputs: Sequence[PyTree] | None

    def weights(self, batch: Batch | None = None) -> Weights:
        """Fresh arrays, which the first step is free to donate. `batch` stands in for the first."""
        if self.given is not None:
            check_integers(self.given, "(params, buffers)")
            return jax.tree.map(self._own, self.given)
        key = jax.random.key(self.seed)
        init = functools.partial(nn.init, self.loss.model, key, mesh=self.layout)
        if self.example_inputs is not None:
            return init(*self.example_inputs, method=self.loss.method)
        try:
            return init()
        except ArgumentError:
            pass  # The model infers its shapes. Any other refusal comes again below.
        batch = self.loader.first() if batch is None else batch
        with self.loss.explaining_arguments(batch, {}):
            return init(*batch, method=self.loss)

    def renames(self, saved: PyTree, *, certain: bool = False) -> dict[str, str]:
        """The model's key for each of those in `saved` that a layer's `name=` made."""
        inputs, method = self.example_inputs or (), self.loss.method
        if not self.loss.model.variables.open_prefixes:
            inputs, method = (), None
        elif self.example_inputs is None:
            inputs, method = self.loader.first(), self.loss
        return key_upgrades(self.loss.model, saved, *inputs, method=method, certain=certain)

    def state(self, weights: Weights) -> TrainState:
        """The state at step 0, which takes `weights` over."""
        key, mesh, tables = self._step_key(), self.layout, self._tables
        state = TrainState.create(
            *weights, self.optimizer, key, copy=False, mesh=mesh, tables=tables
        )
        if self.opt_state is None:
            return state
        return self.place(state.replace(opt_state=jax.tree.map(self._own, self.opt_state)))

    def template(self) -> TrainState:
        """The shapes and shardings of the state, without its memory."""
        with contextlib.suppress(*NEEDS_VALUES):
            return self.place(jax.eval_shape(lambda: self.state(self.weights())))
        # The model infers its shapes in a call that branches on values, so it has to run.
        return self.place(jax.eval_shape(self.state, self.weights()))

    def warm(self, path: Location) -> TrainState:
        """The weights at `path`, and the optimizer's moments if they fit, at step 0."""
        if not checkpoint.can_load(path):
            return self._warm_from_paddle(path)
        template = self.template()
        split = [name for name, value in template.params.items() if is_row_sharded(value)]
        like = split_template(path, self.layout, split)
        loaded, optimizers = load_persistables(path, like=like)
        details = metadata_of(path).get("trainer")
        if details is None or "fingerprint" not in details:
            renames = self.renames(loaded, certain=details is not None)
            loaded, optimizers = rename_keys((loaded, optimizers), renames)
        if (base := self.loss.model.variables.base) and base.isdisjoint(loaded):
            loaded |= {key: x for key, x in self.weights()[1].items() if key in base}
        expected = shapes(template.params | template.buffers)
        if difference := first_difference(shapes(loaded), expected):
            raise ArgumentError(
                f"Cannot warm start from {path}: {difference}. Use the model it was saved from."
            )
        check_integers(loaded, str(path))
        # Popped one by one, so that each host copy is freed as its device copy is made.
        params = {name: self._take(loaded.pop(name)) for name in template.params}
        buffers = {name: self._take(loaded.pop(name)) for name in template.buffers}
        opt_state = self._take_fitting(optimizers, template, params)
        if opt_state is None:
            if optimizers:
                warnings.warn(
                    f"The optimizer state in {path} does not fit this optimizer, which starts "
                    "afresh. The weights were loaded.",
                    JaxfluidWarning,
                    stacklevel=2,
                )
                optimizers.clear()
            return self.state((params, buffers))
        state = self._at_step_0(params, buffers, opt_state)
        # The schedules start again, or the saved learning rate would override this run's. Under
        # jit the fresh moments are never computed, since they are not returned.
        fresh = iter(jax.jit(lambda p: schedules_in(self.optimizer.init(p)))(state.params))
        opt_state = map_schedules(lambda _: next(fresh), state.opt_state)
        opt_state = with_injections_of(self.optimizer, opt_state, state.params, restart=True)
        return self._at_step_0(state.params, state.buffers, opt_state)

    def resumed(self, state: TrainState, path: Location, *, allow_changes: bool) -> TrainState:
        """The state from `path`, refused unless it is this optimizer's, at its learning rate."""
        try:
            opt_state = adopt_state(
                self.optimizer,
                state.opt_state,
                state.params,
                steps=state.step,
                schedule="optimizer" if allow_changes else None,
                advice="To keep the checkpoint's, make the optimizer with learning_rate={saved}. "
                "To take {given}, pass allow_changes=True (--allow-changes).",
            )
        except ArgumentError as error:
            raise ArgumentError(f"Cannot resume from {path}. {error}") from None
        if allow_changes:
            opt_state = with_injections_of(self.optimizer, opt_state, state.params, restart=False)
        return self.place(state.replace(opt_state=opt_state))

    def place(self, state: TrainState) -> TrainState:
        """`state`, real or abstract, on the run's devices."""
        return self.layout.place(state, self._tables)

    def _warm_from_paddle(self, path: Location) -> TrainState:
        model = self.loss.model
        try:
            params, buffers = paddle.from_state_dict(model, load_persistables(path)[0])
        except ArgumentError as error:
            raise ArgumentError(
                f"Cannot warm start from {path}; for more control, give the trainer params= and "
                f"buffers= from jf.from_state_dict. {error}"
            ) from None
        try:
            optimizer = getattr(self.optimizer, "averages", self.optimizer)
            opt_state = paddle.load_optimizer(path, optimizer, model, warm_start=True)
        except NotFoundError:  # only weights were saved
            return self.state((params, buffers))
        except (ArgumentError, ArgumentTypeError) as error:
            message = f"The weights were loaded, but the optimizer starts afresh. {error}"
            warnings.warn(message, JaxfluidWarning, stacklevel=3)
            return self.state((params, buffers))
        return self._at_step_0(params, buffers, opt_state)

    def _take_fitting(
        self, optimizers: dict[str, optax.OptState], template: TrainState, params: StateDict
    ) -> optax.OptState | None:
        """The saved state of this kind of optimizer, whatever its schedule, if there is one."""

        def is_node(node: object) -> bool:
            return is_schedule(node) or _is_node(node)

        def moments(tree: optax.OptState) -> list[tuple[str, str]]:
            bare = jax.tree.map(lambda n: None if is_schedule(n) else n, tree, is_leaf=is_schedule)
            return list(shapes(bare).items())

        expected, structure = jax.tree.flatten(template.opt_state, is_leaf=is_node)
        for name in optimizers:
            try:
                saved = without_average(optimizers[name])  # which is of the other run's steps
                saved = adopt_state(self.optimizer, saved, params, schedule="state")
            except ArgumentError:
                continue
            nodes = jax.tree.leaves(saved, is_leaf=is_node)[::-1]
            if moments(saved) == moments(template.opt_state) and len(nodes) == len(expected):
                del optimizers[name], saved
                on_device = [jax.tree.map(self._take, nodes.pop()) for _ in range(len(nodes))]
                return jax.tree.unflatten(structure, on_device)
        return None

    def _at_step_0(
        self, params: StateDict, buffers: StateDict, opt_state: optax.OptState
    ) -> TrainState:
        state = TrainState(params, buffers, opt_state, self._step_key(), jnp.int32(0))
        return self.place(state)

    @property
    def _tables(self) -> Collection[str]:
        return self.loss.model.variables.sparse_tables

    def _take(self, array: _Array) -> _Array:
        """On the device, if there is only one. Otherwise the layout places it later, by shard."""
        return jnp.asarray(array) if self.layout.is_trivial else array

    def _own(self, array: _Array) -> _Array:
        # Placing a host array copies it.
        return jnp.array(array) if self.layout.is_trivial or isinstance(array, jax.Array) else array

    def _step_key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), 2)  # jf.init uses 1


def split_template(
    path: Location,
    layout: Layout | None,
    tables: Collection[str],
    keys: Sequence[str] | None = None,
) -> PyTree:
    """A `like=` that reads those of `tables` that `layout` splits, and their moments, by shard.

    All else goes to the host. None, which means no template, if there is nothing to split.
    """
    if layout is None or layout.size == 1 or not checkpoint.is_checkpoint(path):
        return None
    stored = checkpoint.read_shapes(path, keys=keys)

    def is_split(where: KeyPath, leaf: PyTree) -> bool:
        names = [getattr(entry, "key", "") for entry in where]
        return np.ndim(leaf) == 2 and any(n in tables and layout._splits(n, leaf) for n in names)

    def template(where: KeyPath, leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if is_split(where, leaf):
            return shard_rows(leaf, layout.mesh)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            return leaf
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    if not any(is_split(*pair) for pair in jax.tree.leaves_with_path(stored)):
        return None
    return jax.tree.map_with_path(template, stored)


def shapes(tree: PyTree) -> dict[str, str]:
    """The type and shape of every leaf, by its path, to compare a saved state with this run's."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree, _is_node):
        if not isinstance(leaf, Origin):  # which says whose state it is, and is no part of a shape
            dtype = jax.dtypes.result_type(leaf.array if is_row_sharded(leaf) else leaf)
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            found[name] = f"{dtype}{list(getattr(leaf, 'shape', ()))}"
    return found


def first_difference(saved: dict[str, str], ours: dict[str, str]) -> str | None:
    """Puts into words how two results of `shapes` differ, if they do."""
    for name in {**ours, **saved}:
        if saved.get(name) != ours.get(name):
            return (
                f"{name!r} is {saved.get(name, 'missing')} there "
                f"and {ours.get(name, 'missing')} here"
            )
    return None


def _is_node(node: object) -> bool:
    return is_row_sharded(node) or isinstance(node, Origin)
