"""Running the layers of a linen model as `tune` says, by intercepting their methods."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from flax.linen.module import InterceptorContext

from jaxfluid import _compat, _pytrees, nn
from jaxfluid.export import StoredLayer, Tuning
from jaxfluid.nn import warn_unchanged, with_products_in
from jaxfluid.tuning._parts import Parts, keys_by_layer

T = TypeVar("T")

_NO_PARTS = Parts("")
_STOCK_PRODUCTS = (
    linen.Dense,
    linen.DenseGeneral,
    linen.Einsum,
    linen.Conv,
    linen.ConvLocal,
    linen.ConvTranspose,
    linen.MultiHeadDotProductAttention,
)
# Stock modules are told their mode, by a field or an argument that is true in eval mode.
_STOCK_MODES = {
    linen.BatchNorm: "use_running_average",
    linen.Dropout: "deterministic",
    linen.MultiHeadDotProductAttention: "deterministic",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `tune`."""

    keep_in_eval: Parts = _NO_PARTS
    recompute: Parts = _NO_PARTS
    compute_dtype: np.dtype | None = None

    def __bool__(self) -> bool:
        return bool(self.keep_in_eval or self.recompute) or self.compute_dtype is not None


class Interceptor:
    """Applies `settings` during one run of a model that has these `keys`."""

    def __init__(self, settings: Settings, keys: Iterable[str]) -> None:
        self._settings = settings
        self._keys = keys_by_layer(key.rpartition(":")[2] for key in keys)
        self._names: set[str] = set()
        self._in_eval = self._in_stage = False

    def __call__(
        self, method: Callable[..., T], args: Any, kwargs: Any, context: InterceptorContext
    ) -> T:
        module, settings = context.module, self._settings
        is_own = nn.running_tuning.value is settings  # and not of a model that the loss runs
        if not is_own or module.scope is None or context.method_name == "setup":
            return method(*args, **kwargs)
        self._names.add(".".join(module.path))
        in_eval, is_stage = self._in_eval or self._is_in_eval(module), self._is_stage(module)
        fields = self._fields(module, in_eval, is_stage or self._in_stage)
        flag = next((f for kind, f in _STOCK_MODES.items() if isinstance(module, kind)), None)
        if in_eval and flag and context.method_name == "__call__":
            bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
            if bound.arguments.get(flag) is None:
                fields[flag] = True
            else:
                bound.arguments[flag] = True
                args, kwargs = bound.args, bound.kwargs
        call = functools.partial(method, *args, **kwargs)
        if settings.compute_dtype is not None and self._makes_own_products(context):
            call = functools.partial(_narrowed, settings.compute_dtype, call, module)
        # An eager call has no gradient, and its Python may branch on values.
        is_eager = _compat.is_untraced() or jax.config.values["jax_disable_jit"]
        if is_stage and not (self._in_stage or is_eager):
            call = functools.partial(_traced, lambda f: jax.checkpoint(f)(), call, module)
        own = {"_in_eval": in_eval, "_in_stage": is_stage or self._in_stage}
        mode = nn.training_mode(False) if in_eval else contextlib.nullcontext()
        with _setting(self, own), _setting(module, fields), mode:
            return call()

    def note(self, net: linen.Module) -> None:
        """Learns the names of the layers that `setup()` makes, and refuses what they cannot do."""
        for module in nn.walk(net):
            self._names.add(".".join(module.path))
            if isinstance(module, StoredLayer):
                self._names.update(nn.key_prefix(module) + name for name in module._inner_names())
                self._fields(module, self._is_in_eval(module), self._is_stage(module))

    def check(self) -> None:
        """Refuses a pattern that names nothing that has been seen."""
        for parts in (self._settings.keep_in_eval, self._settings.recompute):
            parts.check(self._keys[""], self._names - {""}, "key and no layer")

    def _makes_own_products(self, context: InterceptorContext) -> bool:
        """Whether the module is a stock one or a user's, and so reads no `compute_dtype`."""
        module, path = context.module, ".".join(context.module.path)
        if isinstance(module, _STOCK_PRODUCTS):
            return True
        code = getattr(context.orig_method, "func", context.orig_method)
        is_users = not code.__module__.startswith(("jaxfluid.", "flax."))
        # Only one without sub-layers, since those may have dtypes of their own.
        keys = self._keys[path]
        is_leaf = bool(keys) and all(key.rpartition(".")[0] == path for key in keys)
        own = getattr(module, "compute_dtype", None)  # which it may have from the layer above
        is_free = own is None or own == self._settings.compute_dtype
        return context.method_name == "__call__" and is_users and is_leaf and is_free

    def _is_in_eval(self, module: linen.Module) -> bool:
        parts, path = self._settings.keep_in_eval, ".".join(module.path)
        # "backbone.*" has all of the backbone's keys, so it has the backbone's own dropout too.
        return parts.has_name(nn.key_prefix(module)) or self._names_layer(parts, module, path)

    def _is_stage(self, module: linen.Module) -> bool:
        return self._names_layer(self._settings.recompute, module, ".".join(module.path))

    def _names_layer(self, parts: Parts, module: linen.Module, path: str) -> bool:
        keys = self._keys[path]
        if isinstance(module, StoredLayer):  # whose keys may be flat, though it has many parts
            by_keys = parts.test and all(map(parts.test, keys))
            return bool(path and (parts.has_name(path) or by_keys))
        if not path:  # a model that is a single layer
            return not any("." in key for key in keys) and any(map(parts.has_key, keys))
        return parts.has_layer(path, keys)

    def _fields(self, module: linen.Module, in_eval: bool, in_stage: bool) -> dict[str, Any]:
        """The attributes with which `module` is to run."""
        settings = self._settings
        if isinstance(module, StoredLayer):
            opts_out = module.compute_dtype is not None and np.float32 == jnp.dtype(
                module.compute_dtype
            )
            tuning = Tuning(
                frozenset() if in_eval else self._inner_eval(module),
                () if in_stage else self._inner_stages(module),
                None if opts_out else settings.compute_dtype,
            )
            return {} if tuning == Tuning() else module._fields_for(tuning)
        if isinstance(module, nn.Layer) and module.compute_dtype is None:
            return {"compute_dtype": settings.compute_dtype}
        return {}

    def _inner(self, module: StoredLayer, parts: Parts, ends: tuple[str, ...] = ("",)) -> set[str]:
        """The keys and the inner names of `module` that `parts` has, without its prefix."""
        if not parts:
            return set()
        prefix = nn.key_prefix(module)
        found = set(filter(parts.has_key, self._keys[prefix[:-1]]))
        for name in (prefix + name for name in module._inner_names()):
            if parts.has_layer(name, self._keys[name]) or any(
                parts.has_name(name + e) for e in ends
            ):
                found.add(name)
        return {name.removeprefix(prefix) for name in found}

    def _inner_eval(self, module: StoredLayer) -> frozenset[str]:
        found = self._inner(module, self._settings.keep_in_eval, ("", "."))
        below = (name for name in module._inner_names() if found and _outermost(name, found))
        return frozenset(found.union(below))

    def _inner_stages(self, module: StoredLayer) -> tuple[frozenset[str], ...]:
        """A stage for each sub-layer, or in a program without any, for each pattern."""
        parts = self._settings.recompute
        if getattr(module, "keys_are_names", False):
            stages = [self._inner(module, part) for part in parts.each()]
            return tuple(frozenset(stage) for stage in stages if stage)
        found, by_layer = self._inner(module, parts), dict[str | None, set[str]]()
        for key in (*module.stored.params, *module.stored.buffers) if found else ():
            by_layer.setdefault(_outermost(key, found), set()).add(key)
        return tuple(frozenset(keys) for layer, keys in by_layer.items() if layer)


def _outermost(name: str, among: set[str]) -> str | None:
    """The first of the layers above `name`, and then `name` itself, that is one of `among`."""
    ends = (*(i for i, letter in enumerate(name) if letter == "."), len(name))
    return next((name[:end] for end in ends if name[:end] in among), None)


@contextlib.contextmanager
def _setting(owner: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """Sets attributes for a while. A bound module is a copy that belongs to this run."""
    before = {name: vars(owner).get(name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


def _narrowed(dtype: np.dtype, call: Callable[[], T], module: Any) -> T:
    """`call()` with its products in `dtype`, if it can be traced."""
    try:
        return _traced(functools.partial(with_products_in, dtype), call, module)
    except nn.NEEDS_VALUES:
        if not _compat.is_untraced():
            raise
    warn_unchanged(dtype, f"an eager call of {type(module).__name__}, which reads arrays' values")
    return call()


def _traced(transform: Callable[[Callable[[], Any]], Any], call: Callable[[], T], module: Any) -> T:
    """`call()` of a bound module through `transform`, which traces a function of no arguments.

    Unlike linen's lifted transforms it copies no module, so shared layers and draws stay the same.
    """
    scope, found = module.scope, dict[str, Any]()

    def variables() -> dict[tuple[str, ...], Any]:
        return traverse_util.flatten_dict(_compat.all_mutable_variables(scope))

    def arrays() -> list[jax.Array]:
        before, output = variables(), call()
        changed = {path: x for path, x in variables().items() if x is not before.get(path)}
        found["leaves"], found["structure"] = _pytrees.flatten((output, changed))
        return [leaf for leaf in found["leaves"] if isinstance(leaf, jax.core.Tracer)]

    results = iter(transform(arrays))
    leaves = [next(results) if isinstance(x, jax.core.Tracer) else x for x in found["leaves"]]
    output, changed = found["structure"].unflatten(leaves)
    for (*above, name), value in changed.items():
        holder: Any = _compat.all_mutable_variables(scope)
        for part in above:
            holder = holder[part]
        holder[name] = value
    return output
