"""Evaluating a jaxpr one equation at a time, for the transformations that rewrite some of them."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core, source_info_util

# The `jax.named_scope` by which `F.embedding` marks the lookups that `value_and_grad` keeps sparse.
SPARSE_LOOKUP_SCOPE = "jaxfluid_sparse_lookup"


def interpret(
    jaxpr: Any,
    args: Sequence[Any],
    rule: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]],
    consts: Sequence[Any] = (),
) -> list[Any]:
    """The results of `jaxpr`, where `rule(eqn, inputs)` gives those of each equation."""
    # A jaxpr is closed (it carries its constants) or open, depending on the primitive and release.
    consts, jaxpr = consts or getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: core.Var | core.Literal) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with (
            source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
            eqn.ctx.manager,
        ):
            values.update(zip(eqn.outvars, rule(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def bind(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """The results of `eqn` as it stands."""
    results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]
