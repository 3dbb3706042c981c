"""One test for each private name in use, so that an upgrade that breaks one says which."""

import subprocess
import sys

import flax.core
import jax
import jax.numpy as jnp
from flax import linen
from jax.extend.mlir import ir

from jaxfluid import _compat


def test_a_weakened_array_keeps_its_dtype():
    weak = _compat.weaken(jnp.ones(2, jnp.bfloat16))
    assert (weak.weak_type, weak.dtype) == (True, jnp.bfloat16)


def test_dead_code_and_its_inputs_are_dropped():
    traced = jax.make_jaxpr(lambda x, y: [jnp.sin(x), jnp.cos(y)][0])(1.0, 2.0)
    jaxpr, reads = _compat.without_dead_code(traced)
    assert ([eqn.primitive.name for eqn in jaxpr.eqns], reads) == (["sin"], [True, False])
    assert len(_compat.without_dead_code(traced, keep_inputs=True)[0].invars) == 2


def test_the_ir_context_knows_stablehlo():
    with _compat.ir_context():
        assert "stablehlo.add" in str(ir.Module.parse(jax.jit(jnp.add).lower(1, 2).as_text()))


def test_the_random_streams_of_a_scope():
    key = jax.random.key(0)
    scope = flax.core.bind({}, rngs={"noise": key})
    scope.make_rng("noise")
    assert (_compat.stream_names(scope), _compat.draw_counts(scope)) == (["noise"], {"noise": 1})
    with _compat.folded_streams(scope, [7]):
        assert _compat.stream_key(scope, "noise") == jax.random.fold_in(key, 7)
    assert _compat.stream_key(scope, "noise") == key


def test_the_variables_of_a_scope():
    scope, other = (flax.core.bind({}, mutable=["state"]) for _ in range(2))
    child = scope.push("a")
    _compat.variable_at(child, ["b", "c"], "state", lambda: 1).value += 1
    _compat.variable_at(child, ["b", "d"], "state", lambda: 5)
    assert _compat.all_mutable_variables(child) == {"state": {"a": {"b": {"c": 2, "d": 5}}}}
    assert _compat.share_root(child, scope) and not _compat.share_root(child, other)


def test_setup_is_run_once_and_only_on_a_bound_module():
    runs = []

    class Counted(linen.Module):
        def setup(self):
            runs.append(self.scope)

    _compat.set_up(Counted())
    _compat.set_up(bound := Counted().bind({}))
    _compat.set_up(bound)
    assert runs == [bound.scope]


def test_compact_methods_and_lifted_classes_are_told_apart():
    assert _compat.is_compact(linen.Dense.__call__) and not _compat.is_compact(linen.Embed.__call__)
    assert _compat.is_lifted(linen.remat(linen.Dense)) and not _compat.is_lifted(linen.Dense)


def test_the_cluster_the_collectives_and_the_exit_hook():
    script = """
import socket
from concurrent.futures import ThreadPoolExecutor
import jax
from jaxfluid import _compat

cluster = _compat.cluster
assert (cluster.client, cluster.process_id, cluster.num_processes) == (None, 0, 1)
with socket.create_server(("127.0.0.1", 0)) as probe:
    address = "127.0.0.1:%d" % probe.getsockname()[1]
jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address)
cluster.client.key_value_set("key", "value")
assert cluster.client.blocking_key_value_get("key", 10_000) == "value"

_compat.bind_cpu_collectives("127.0.0.1")
assert not _compat.has_computed()
assert jax.devices("cpu") and _compat.has_computed()

pool = ThreadPoolExecutor(1)
pool.submit(int).result()
_compat.before_exit(lambda: pool.submit(print, "pools still work").result())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pools still work" in result.stdout, result.stderr
