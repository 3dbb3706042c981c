"""Every private, undocumented or unsafe name of JAX, flax, Orbax or Python that is used.

This is the file to check after an upgrade. ruff keeps such imports out of the others.
"""

import concurrent.futures.thread  # noqa: F401 (registers its exit hook before any of ours)
import contextlib
import contextvars
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax.core.scope import LazyRng, Scope, Variable
from flax.linen import module as linen_module
from jax._src import clusters, distributed, xla_bridge
from jax._src.core import trace_ctx, trace_state_clean
from jax._src.export import shape_poly
from jax._src.interpreters import batching, pxla
from jax._src.lib import _jax
from jax._src.numpy import indexing
from jax.extend import core
from jax.extend.backend import register_backend_factory
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir, partial_eval

# What `jax.distributed` knows: `client` (its key-value store, or None), `process_id` and
# `num_processes`. Unlike `jax.process_index()`, reading them starts no backend.
cluster = distributed.global_state
has_computed = xla_bridge.backends_are_initialized
# Fills in the coordinator, process count, process id and local devices from Slurm, MPI and such.
detect_cluster = clusters.ClusterEnv.auto_detect_unset_distributed_params
is_untraced = trace_state_clean  # whether no transformation of JAX is running
ir_context = mlir.make_ir_context


# Compiler options, which only an outermost jit may have; see `runs_directly_on_cpu`.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def runs_directly_on_cpu() -> bool:
    """Whether a jitted function that is called now is compiled by itself, and for a CPU."""
    return is_untraced() and jax.default_backend() == "cpu"


def weaken(array: jax.Array) -> jax.Array:
    """The same values and dtype, weakly typed."""
    return jax.lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=True, sharding=None
    )


def with_64_bit_sizes(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """A lowering rule's `context`, for a part of a module that is lowered under `enable_x64`.

    JAX takes the width of symbolic sizes from that setting, and caches functions that have them.
    """
    int64 = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
    sizes = [stablehlo.convert(int64, size) for size in context.dim_var_values]
    return context.replace(module_context=module, dim_var_values=tuple(sizes))


def current_trace() -> object:
    """What stands for the innermost running transformation."""
    return trace_ctx.trace


def is_batched(tree: Any) -> bool:
    """Whether an array of `tree` is directly under `jax.vmap`."""
    return any(isinstance(leaf, batching.BatchTracer) for leaf in jax.tree.leaves(tree))


def is_concrete(tree: Any) -> bool:
    """Whether what is computed from `tree` can be read: under `jax.grad`, but not `jax.jit`."""
    if is_untraced():
        return True
    traced = (
        x for x in (*jax.tree.leaves(tree), jax.lax.add(0, 0)) if isinstance(x, jax.core.Tracer)
    )
    return all(x.to_concrete_value() is not None for x in traced)


def put_beside(array: np.ndarray, like: jax.Array) -> jax.Array:
    """`array` on the one device of `like`, several times as quickly as by `jax.device_put`."""
    kind = jax.core.ShapedArray(array.shape, array.dtype)
    return pxla.batched_device_put(kind, like.sharding, [array], [*like.devices()], like.committed)


def without_dead_code(
    traced: core.ClosedJaxpr, *, keep_inputs: bool = False
) -> tuple[core.Jaxpr, list[bool]]:
    """The open jaxpr of what the outputs of the closed `traced` need, and which inputs it takes."""
    outputs = [True] * len(traced.out_avals)
    return partial_eval.dce_jaxpr(traced.jaxpr, outputs, instantiate=keep_inputs)


def keep_when_unused(primitive: core.Primitive) -> None:
    """Stops JAX from dropping `primitive` as dead code."""
    # The equation is the last of two or three arguments, depending on the release.
    partial_eval.dce_rules[primitive] = lambda *args: ([True] * len(args[-1].invars), args[-1])


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a `scan` equation's inputs are constants, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def expansion(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The jaxpr that `eqn` stands for, if it is one of JAX's high-level primitives."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    avals: list[Any] = [var.aval for var in eqn.invars]
    is_wide = any(aval.dtype in (np.int64, np.uint64, np.float64) for aval in avals)
    with jax.enable_x64() if is_wide else contextlib.nullcontext():
        return jax.make_jaxpr(functools.partial(eqn.primitive.to_lojax, **eqn.params))(*avals)


def is_exporting(lowering_context: mlir.LoweringRuleContext) -> bool:
    """Whether a primitive is being lowered for `jax.export`."""
    return lowering_context.module_context.lowering_parameters.for_export


def running_module() -> linen_module.Module | None:
    """The innermost linen module whose method is running, or None."""
    return linen_module._context.module_stack[-1]


@contextlib.contextmanager
def intercepting_first(interceptor: linen_module.Interceptor) -> Iterator[None]:
    """`linen.intercept_methods`, but ahead of the other interceptors, which may skip the rest."""
    stack = linen_module._global_interceptor_stack._storage
    stack.insert(0, interceptor)
    try:
        yield
    finally:
        stack.remove(interceptor)


def observe_tracing_errors(observer: Callable[[Exception], None]) -> None:
    """Shows `observer` each error by which JAX says that it lacks a value, as that is made."""

    def observe(kind: Any) -> None:
        def init(error: Exception, *args: object, original: Any = kind.__init__) -> None:
            original(error, *args)
            observer(error)

        kind.__init__ = init

    observe(jax.errors.JAXTypeError)
    observe(jax.errors.JAXIndexError)
    observe(jax.errors.InconclusiveDimensionOperation)


def observe_plain_failures(observer: Callable[[], None]) -> None:
    """Calls `observer` where the lack of a value ends in a plain `IndexError` or `TypeError`."""

    def observe(owner: object, name: str, fails: Callable[..., object]) -> None:
        original = getattr(owner, name)

        def method(*args: object) -> object:
            if fails(*args):
                observer()
            return original(*args)

        setattr(owner, name, method)

    tracer, is_free = jax.core.Tracer, jax.export.is_symbolic_dim
    observe(tracer, "__len__", lambda x: any(map(is_free, getattr(x, "shape", ())[:1])))
    observe(tracer, "__format__", lambda _, spec: spec)
    bound = "_is_slice_element_none_or_constant_or_symbolic"
    observe(indexing, bound, lambda x: isinstance(x, tracer))


def observe_symbolic_sizes(observer: Callable[..., None]) -> None:
    """Calls `observer(frame, method, size, *other)` before each guess about a symbolic size.

    JAX takes such a size to be true, and to be unequal to whatever it is not sure to equal.
    """

    def observe(name: str, original: Callable[..., object]) -> None:
        def method(*args: object) -> object:
            observer(sys._getframe(1), name, *args)
            return original(*args)

        setattr(shape_poly._DimExpr, name, method)

    for name in ("__eq__", "__ne__", "__hash__", "__bool__"):
        observe(name, getattr(shape_poly._DimExpr, name, lambda _: True))


_decider = contextvars.ContextVar[Callable[[Any, bool], bool] | None]("decider", default=None)


@contextlib.contextmanager
def deciding_sizes(decide: Callable[[Any, bool], bool]) -> Iterator[None]:
    """Has `decide(size, is_check)` say whether `size >= 0`, where JAX cannot tell and would raise.

    `is_check` is true if JAX only wants to know that an indexed axis is not empty.
    """
    _patch_comparisons()
    token = _decider.set(decide)
    try:
        yield
    finally:
        _decider.reset(token)


@functools.cache
def _patch_comparisons() -> None:
    def patch(name: str, sign: int, margin: int) -> None:
        original = getattr(shape_poly._DimExpr, name)

        def compare(size: Any, other: Any) -> bool:
            try:
                return original(size, other)
            except jax.errors.InconclusiveDimensionOperation:
                if (decide := _decider.get()) is None:
                    raise
                caller = sys._getframe(1).f_code.co_name
                is_check = caller in ("_gather_shape_rule", "_scatter_shape_rule")
                return decide(sign * (size - other) - margin, is_check)

        setattr(shape_poly._DimExpr, name, compare)

    for arguments in (("__ge__", 1, 0), ("__gt__", 1, 1), ("__le__", -1, 0), ("__lt__", -1, 1)):
        patch(*arguments)


def share_root(scope: Scope | None, other: Scope | None) -> bool:
    """Whether two flax scopes belong to the same call of a model."""
    return scope is not None and other is not None and scope.root is other.root


def all_mutable_variables(scope: Scope) -> Mapping[str, Any]:
    """The live dicts of the whole model that a flax scope belongs to, by mutable collection."""
    return scope.root.mutable_variables()


def variable_at(
    scope: Scope, path: Sequence[str], collection: str, make: Callable[[], jax.Array]
) -> Variable:
    """Declares a variable at `path` below a flax scope, with no module for the steps between."""
    for part in path[:-1]:
        scope = scope.push(part, reuse=True)
    return scope.variable(collection, path[-1], make)


def stream_names(scope: Scope) -> list[str]:
    """The random streams of a flax scope."""
    return list(scope.rngs)


def stream_key(scope: Scope, name: str) -> jax.Array:
    """The key from which a flax scope draws those of the stream `name`."""
    return scope.rngs[name].as_jax_rng()


def draw_counts(scope: Scope) -> dict[str, Any]:
    """A flax scope's own dict of how many keys it has drawn from each stream."""
    return scope.rng_counters


@contextlib.contextmanager
def folded_streams(scope: Scope, numbers: Iterable[int | jax.Array]) -> Iterator[None]:
    """Folds `numbers`, which may be traced, into each stream of a flax scope for a while."""
    before = dict(scope.rngs)
    for number in numbers:
        for name in before:
            scope.rngs[name] = LazyRng.create(jax.random.fold_in(stream_key(scope, name), number))
    try:
        yield
    finally:
        scope.rngs.update(before)


def set_up(module: linen_module.Module) -> None:
    """Runs the `setup()` of `module`, unless it has run or the module is not bound."""
    module._try_setup()


def shared_as(module: linen_module.Module, identity: object) -> linen_module.Module:
    """`module`, which linen now takes to be the same as any other with this identity."""
    object.__setattr__(module, "_id", identity)
    return module


def is_initializing(module: Any) -> bool:
    """Whether an NNX module is in its `lazy_init`."""
    return module._pytree__state.initializing


def is_compact(method: object) -> bool:
    """Whether `method` is decorated with `linen.compact`."""
    return hasattr(method, "compact")


def module_in_setup(parent: object) -> linen_module.Module | None:
    """The module whose running `setup()` is making a child with this `parent` field, or None."""
    if parent is linen_module._unspecified_parent:
        parent = linen_module._context.module_stack[-1]
    return parent if isinstance(parent, linen_module.Module) and parent._state.in_setup else None


def is_lifted(kind: type) -> bool:
    """Whether a linen transform, such as `remat` or `scan`, made the class `kind`."""
    return kind.__module__ == "flax.linen.transforms"


def bind_cpu_collectives(address: str) -> None:
    """Makes Gloo listen on `address`. Left alone, it takes whatever the host's name resolves to."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(cluster.client, hostname=address)
        return xla_bridge.make_cpu_client(gloo)

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        register_backend_factory("cpu", make_client, fail_quietly=False)


@contextlib.contextmanager
def quiet(logger: str) -> Iterator[None]:
    """Drops a library's INFO lines, which show once Paddle has lowered the root logger's level."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or logging.root.level < logging.INFO

    logging.getLogger(logger).addFilter(is_shown)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_shown)


def start_quietly() -> None:
    """Starts JAX's backends, without a line for each one that is absent."""
    with quiet(xla_bridge.logger.name):
        jax.devices()


def process_index() -> int:
    """`jax.process_index`, which starts no backend in a lone process."""
    return jax.process_index() if has_computed() or cluster.client is not None else 0


_orbax_calls: list[None] = []  # ours that are running, in any thread
_is_our_call = contextvars.ContextVar("is_our_call", default=False)


@contextlib.contextmanager
def adapting_orbax(path: Any, s3_spec: Callable[[str], dict[str, Any]]) -> Iterator[None]:
    """Has Orbax see the bucket of its `path` as it is now, and start no backend just to log.

    Its paths reach S3, but its arrays do not. `s3_spec(url)` gives TensorStore's spec for those.
    """
    _patch_orbax(s3_spec)
    if "://" in str(path) and hasattr(path._backend, "fs"):
        path._backend.fs(path).invalidate_cache()
    _orbax_calls.append(None)
    token = _is_our_call.set(True)
    try:
        yield
    finally:
        _orbax_calls.pop()
        _is_our_call.reset(token)


@functools.cache
def _patch_orbax(s3_spec: Callable[[str], dict[str, Any]]) -> None:
    from orbax.checkpoint._src.futures.future import AwaitableSignalsContract as Signals
    from orbax.checkpoint._src.multihost import multihost
    from orbax.checkpoint._src.serialization import tensorstore_utils

    build, index = tensorstore_utils.build_kvstore_tspec, multihost.process_index
    exists = tensorstore_utils.assert_parameter_files_exist
    awaited = Signals.get_awaitable_signals_from_contract

    def kvstore(directory: str, name: str | None = None, **options: Any) -> dict[str, Any]:
        if not (_orbax_calls and directory.startswith("s3://")):
            return build(directory, name, **options)
        if options.get("use_ocdbt", True):
            return {"driver": "ocdbt", "base": s3_spec(directory), "path": name or ""}
        spec = s3_spec(f"{directory}/{name}" if name else directory)
        return spec | {"path": spec["path"].removesuffix("/")}

    async def check_exists(*args: Any) -> None:
        if not _orbax_calls:  # Reading the array fails too, and this takes requests of its own.
            await exists(*args)

    def signals(*args: Any, **options: Any) -> Any:
        """Orbax numbers its operations in a global, so ours would wait for the user's last one."""
        return [] if _is_our_call.get() else awaited(*args, **options)

    Signals.get_awaitable_signals_from_contract = signals
    tensorstore_utils.build_kvstore_tspec = kvstore
    tensorstore_utils.assert_parameter_files_exist = check_exists
    multihost.process_index = lambda: process_index() if _orbax_calls else index()


def before_exit(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but early enough that thread pools still take work."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
