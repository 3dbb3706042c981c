"""Every op against a live Paddle, on shapes, dtypes and attributes that are drawn at random.

JAXFLUID_SEED and JAXFLUID_DRAWS set the seed and the number of draws of each case in
`differential/`. JAXFLUID_CASES, a regular expression, chooses among the cases.
"""

import collections
import functools
import inspect
import os
import subprocess
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import _faults
from jaxfluid.errors import CaptureError
from jaxfluid.paddle.ops import TABLE
from jaxfluid.paddle.program import read_graph
from tests.paddle.formats.test_live import PYTHONS
from tests.paddle.ops.kernels import python_of
from tests.paddle.ops.test_ops import ARCHIVES, assert_row_matches
from tests.paddle.program.whole_models import quick_jit

pytestmark = [
    pytest.mark.skipif(not PYTHONS, reason="needs Paddle: run `make test-paddle`"),
    pytest.mark.usefixtures("compile_quickly"),
]
CASES = Path(__file__).with_name("differential")
TOPICS = sorted(path.name.removesuffix("_cases.py") for path in CASES.glob("*_cases.py"))
SEED, PATTERN = os.environ.get("JAXFLUID_SEED", "0"), os.environ.get("JAXFLUID_CASES", "")
DRAWS = {2: "1", 3: "3"}


def run_paddle(major, *arguments):
    command, environment = [python_of(major), *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def draws(tmp_path_factory):
    """Gives the folders of a topic's draws in a major release of Paddle."""

    @functools.cache
    def generate(major, topic):
        folder = tmp_path_factory.mktemp(f"{topic}{major}-")
        count = os.environ.get("JAXFLUID_DRAWS", DRAWS[major])
        refusals = run_paddle(major, CASES / "generate.py", folder, topic, SEED, count, PATTERN)
        print(*sorted({*refusals.splitlines()}), sep="\n")
        return sorted(folder.iterdir())

    return generate


def program_file(folder):
    return next(path for path in folder.iterdir() if path.suffix in (".json", ".pdmodel"))


def recorded(folder):
    seen = {}
    for path in folder.glob("*.npz"):
        with np.load(path) as stored:
            seen.update(stored)
    return seen


def assert_same(ours, paddles, name):
    ours, dtype = np.asarray(ours), jax.dtypes.canonicalize_dtype(paddles.dtype)
    assert (ours.shape, ours.dtype) == (paddles.shape, dtype), (
        f"{name} is {ours.dtype}{list(ours.shape)}, not {dtype}{list(paddles.shape)}"
    )
    if dtype.kind in "biu":
        np.testing.assert_array_equal(ours, paddles, name)
    else:
        tolerance = 2e-2 if dtype == np.float16 else 1e-3
        typical = np.median(np.abs(np.append(paddles[np.isfinite(paddles)], 1)))
        atol = tolerance / 10 * max(typical, 1)
        np.testing.assert_allclose(ours, paddles.astype(dtype), tolerance, atol, err_msg=name)


def assert_same_gradient(ours, seen, name):
    """Where Paddle's is not the slope of its own outputs, ours may be that slope instead."""
    ours, paddles = np.asarray(ours), seen[f"grad/{name}"]

    finite = np.isfinite(paddles)

    def miss(gradient):
        terms = np.where(finite, gradient.real, 0) * seen[f"way/{name}"]
        return abs(terms.sum() - seen[f"slope/{name}"]) / (np.linalg.norm(terms) + 0.1)

    if miss(ours) < 0.01 and miss(paddles) > max(10 * miss(ours), 1e-3):
        return
    assert_same(ours[finite], paddles[finite], f"the gradient of {name}")


def with_gradients(call, feeds, names):
    def forward(moving):
        ys = call(feeds | moving)
        parts = [jnp.stack([y.real, y.imag], -1) if y.dtype == "complex64" else y for y in ys]
        return [y for y in parts if y.dtype == "float32"], ys

    parts, backward, ys = jax.vjp(forward, {name: feeds[name] for name in names}, has_aux=True)
    weights = [np.cos(np.arange(y.size), dtype="float32").reshape(y.shape) for y in parts]
    return ys, {name: grad.conj() for name, grad in backward(weights)[0].items()}


def with_symbolic_sizes(call, feeds, declared):
    """The outputs of an export whose dynamic sizes are symbols, or None if that is refused."""

    def checked(feeds):
        ys, fault = _faults.collect(lambda: call(feeds))
        return ys, 0 if fault is None else fault.code

    if not all(x.size for x in feeds.values()):  # a symbol is at least 1
        return None
    scope, specs = jax.export.SymbolicScope(), {}
    for name, x in feeds.items():
        # Sizes that are equal share a symbol, as the op may need them to be.
        sizes = [
            f"n{size}" if wanted in (None, -1) else str(size)
            for size, wanted in zip(x.shape, declared[name], strict=True)
        ]
        shape = jax.export.symbolic_shape(", ".join(sizes), scope=scope)
        specs[name] = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype))
    if all(isinstance(size, int) for spec in specs.values() for size in spec.shape):
        return None
    try:
        exported = jax.export.export(jax.jit(checked))(specs)
    except (jf.JaxfluidError, NotImplementedError):  # the second is JAX's, for an FFT
        return None
    ys, failed = quick_jit(exported.call)(feeds)
    return None if failed else ys


def compare(folder, seen):
    program, params, buffers = jf.load_program(program_file(folder))
    declared = {spec.name: spec.shape for spec in program.model.input_spec}
    feeds = {name: seen[f"input/{name[1:]}"] for name in declared}
    moving = [name for name in feeds if f"grad/{name}" in seen]

    def call(feeds):
        return jax.tree.leaves(program(params, buffers, **feeds)[0])

    def run():
        return with_gradients(call, feeds, moving) if moving else (call(feeds), {})

    try:
        ys, gradients = quick_jit(run)()
    except CaptureError:  # a shape depends on the data
        ys, gradients = run()
    assert len(ys) == sum(name.startswith("output/") for name in seen)
    for index, y in enumerate(ys):
        assert_same(y, seen[f"output/{index}"], f"output {index}")
    for name, gradient in gradients.items():
        assert_same_gradient(gradient, seen, name)
    for index, y in enumerate(with_symbolic_sizes(call, feeds, declared) or []):
        assert_same(y, seen[f"output/{index}"], f"with symbolic sizes, output {index}")


@pytest.mark.parametrize(
    ("major", "topic"),
    [(major, topic) for major in DRAWS for topic in TOPICS if (major, topic) != (2, "kernel")],
)
def test_outputs_and_gradients_are_paddles(draws, major, topic):
    failures = []
    for folder in draws(major, topic):
        seen = recorded(folder)
        try:
            compare(folder, seen)
        except Exception as error:
            reason = " ".join(str(error).split())[:600]
            failures.append(f"{folder.name}{seen.get('call', '')}\n    {reason}")
    jax.clear_caches()
    if failures:
        pytest.fail("\n".join([f"In {folder.parent}:", *failures]), pytrace=False)


def pir_ops(file):
    return {op.type.removesuffix("_") for op in read_graph(file).block.walk()}


def ops_to_reach():
    """The PIR ops of the table that compute something, and draw no random numbers for it."""
    return {
        name.removesuffix("_")
        for (is_pir, name), entry in TABLE.items()
        if is_pir and not (entry.is_structural or "next_key" in inspect.getsource(entry.function))
    }


def rows_with(wanted, folder):
    """From each topic of `op_rows` to enough of its rows to hold the `wanted` ops."""
    chosen, wanted = collections.defaultdict(list), set(wanted)
    for path in (path for path in ARCHIVES if path.name.startswith("v33")):
        with tarfile.open(path) as archive:
            for member in (m for m in archive if m.name.endswith("/model.json")):
                (folder / "model.json").write_bytes(archive.extractfile(member).read())
                if found := wanted & pir_ops(folder / "model.json"):
                    wanted -= found
                    chosen[".".join(path.name.split(".")[1:-2])].append(Path(member.name).parent)
    return chosen


@pytest.mark.skipif(bool(PATTERN), reason="only some of the cases are drawn")
def test_every_op_is_drawn_or_else_its_row_is_run_on_new_inputs(draws, tmp_path):
    folders = [folder for topic in TOPICS for folder in draws(3, topic)]
    wanted = ops_to_reach().difference(*(pir_ops(program_file(folder)) for folder in folders))
    print("Without a case:", *sorted(wanted))
    for topic, rows in rows_with(wanted, tmp_path).items():
        options = "--seed", str(int(SEED) + 1), "--folder", tmp_path
        run_paddle(3, CASES.with_name("op_rows") / "generate.py", topic, *rows, *options)
    for path in tmp_path.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path / "v33", filter="data")
    for row in sorted(tmp_path.glob("v33/*")):
        assert_row_matches(tmp_path, f"v33/{row.name}", rtol=1e-3, atol=1e-4)
        wanted -= pir_ops(program_file(row))
    assert sorted(wanted) == []
