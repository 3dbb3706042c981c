"""The steps of a plan as `jf.tuning.tune` wants them: in eval mode, in 16 bits, or in stages."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxfluid.export import Tuning
from jaxfluid.paddle._graph import names
from jaxfluid.paddle.program._plan import Apply, Control, Scan, Stage, Step

# Other ops may multiply matrices too, as a resize does, but must not round their values.
_PRODUCTS = re.compile(
    r"(matmul(_v2)?|mul|bmm|mv|b?addb?mm|einsum|multi_dot|fc|linear(_v2)?|bilinear(_tensor_product)?"
    r"|(depthwise_)?conv[23]d(_transpose)?|rnn|flash_attn(_qkvpacked|_v3)?"
    r"|flashmask_attention(_v2)?|memory_efficient_attention)_?"
)
_NO_FACTORS = {"mask", "bounds", "bias", "states", "lengths", "diagonal", "q_offsets", "k_offsets"}


def tuned_steps(steps: Sequence[Step], tuning: Tuning, keys: Mapping[str, str]) -> tuple[Step, ...]:
    """`keys` gives the state-dict key of each stored variable."""

    def names_of(step: Apply) -> set[str]:
        """The keys that an op reads, and its results."""
        read = {keys[name] for name in step.call.reads() if name in keys}
        return read.union(names(step.call.op.outputs))

    def tuned(step: Step) -> Step:
        if isinstance(step, Control):
            blocks = tuple(tuned_steps(block, tuning, keys) for block in step.blocks)
            return dataclasses.replace(step, blocks=blocks)
        if isinstance(step, Scan):
            return dataclasses.replace(step, body=tuned_steps(step.body, tuning, keys))
        if not isinstance(step, Apply):
            return step
        if tuning.compute_dtype is not None and _PRODUCTS.fullmatch(step.call.op.type):
            step = _in_dtype(step, tuning.compute_dtype)
        return dataclasses.replace(step, in_eval=not tuning.in_eval.isdisjoint(names_of(step)))

    result = list(map(tuned, steps))
    for first, last in reversed(_spans(steps, tuning.stages, names_of)):
        result[first : last + 1] = [Stage(tuple(result[first : last + 1]))]
    return tuple(result)


def _in_dtype(step: Apply, dtype: np.dtype) -> Apply:
    entry = step.call.entry
    if step.on_host or entry.padded is not None:
        return step

    @functools.wraps(entry.function)
    def function(**arguments: Any) -> Any:
        factors = {n: arguments[n] for n in step.call.tensors if n not in _NO_FACTORS}
        if any(x.dtype != np.float32 for x in jax.tree.leaves(factors)):
            return entry.function(**arguments)
        is_rnn = step.call.op.type.startswith("rnn")  # whose sums and biases keep 32 bits
        factors = jax.tree.map(lambda x: x if is_rnn and x.ndim < 2 else x.astype(dtype), factors)
        with jax.default_matmul_precision(None):
            results = entry.function(**arguments | factors)
        return jax.tree.map(lambda y: y.astype(np.float32) if y.dtype == dtype else y, results)

    call = dataclasses.replace(step.call, entry=dataclasses.replace(entry, function=function))
    return dataclasses.replace(step, call=call)


def _spans(
    steps: Sequence[Step], stages: Sequence[frozenset[str]], names_of: Callable[[Apply], set[str]]
) -> list[tuple[int, int]]:
    """The first and the last step of each stage, in order. Stages that overlap become one."""
    named = [(i, names_of(step)) for i, step in enumerate(steps) if isinstance(step, Apply)]
    places = ([i for i, own in named if not stage.isdisjoint(own)] for stage in stages)
    spans: list[tuple[int, int]] = []
    for first, last in sorted((found[0], found[-1]) for found in places if found):
        if spans and first <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(last, spans[-1][1])
        else:
            spans.append((first, last))
    return spans
