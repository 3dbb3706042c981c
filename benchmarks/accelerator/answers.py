"""Work whose answers must not depend on the device.

`python -m benchmarks.accelerator.answers FOLDER` writes the default backend's answers there. Inputs
and weights come from NumPy, so they are the same on every backend.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxfluid as jf
from jaxfluid import functional as F
from jaxfluid import nn

# A name, and a pytree of arrays.
Answers = Iterator[tuple[str, Any]]
PADDLE_MODELS = Path(__file__).parents[2] / "tests" / "paddle" / "program" / "models"
ITEMS = 5000  # not a power of two, so the tree's last nodes lack children


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(model: nn.Layer, scale: float = 0.2) -> tuple[dict[str, Any], dict[str, Any]]:
    params, buffers = jf.init(model, jax.random.key(0))
    drawn = {key: scale * normal(*x.shape, seed=i) for i, (key, x) in enumerate(params.items())}
    return jax.device_put(drawn), buffers


def with_gradient(program: Callable[..., Any], params: Any, buffers: Any, **feeds: Any) -> Any:
    """The outputs, the buffers afterwards, and all the weights' gradients as one vector."""

    def loss(params: Any) -> Any:
        outputs, after = program(params, buffers, **feeds)
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(outputs)), (outputs, after)

    grads, results = jax.jit(jax.grad(loss, has_aux=True))(params)
    # Alone, a gradient that should be zero would be all rounding.
    return results, np.concatenate([np.ravel(grad) for grad in jax.tree.leaves(grads)])


def convnet() -> nn.Layer:
    return nn.Sequential(
        *(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.Hardswish(), nn.MaxPool2D(2)),
        *(
            nn.Conv2D(8, 8, 3, groups=8),
            nn.GroupNorm(2, 8),
            nn.Conv2DTranspose(8, 4, 2, 2, groups=2),
        ),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2D(3, 2, 1)),
        *(nn.AdaptiveAvgPool2D(5), nn.Flatten(), nn.Dropout(0.2), nn.Linear(100, 10)),
    )


def layers(folder: Path) -> Answers:
    sequences = normal(4, 9, 16)
    models = {
        "convolutions": (convnet(), normal(4, 3, 16, 16)),
        "LSTM": (nn.LSTM(16, 12, 2, "bidirect"), sequences),
        "GRU": (nn.GRU(16, 12), sequences),
        "transformer": (nn.TransformerEncoderLayer(16, 4, 32, activation="gelu"), sequences),
    }
    for name, (model, x) in models.items():

        def run(params: Any, buffers: Any, model: nn.Layer = model, x: np.ndarray = x) -> Any:
            return jf.to_static(model)(params, buffers, x, key=jax.random.key(1))

        with jax.default_matmul_precision("highest"):
            answer = with_gradient(run, *weights(model))
        yield name, answer


def repeats_and_ties(folder: Path) -> Answers:
    """A GPU writes in no fixed order, so repeated places must be settled first."""
    rng = np.random.default_rng(0)
    places, tied = rng.integers(0, 50, 20_000), rng.integers(0, 4, (2, 4, 50, 60)).astype("f")
    table, rows = normal(50, 4), normal(len(places), 4)
    yield "scatter", F.scatter(table, places, rows)
    yield "index_put", F.index_put(table, [places], rows)
    yield "put_along_axis", F.put_along_axis(table, places[:, None], rows, 0)
    yield "topk", F.topk(tied, 20)
    yield "max_pool2d", jax.grad(lambda x: F.max_pool2d(x, 3, 2, 1).sum())(tied)


def paddle_programs(folder: Path) -> Answers:
    """With no precision set, since Paddle's programs must be exact by default."""
    for name in ("v18/convnet", "v33/convnet", "v33/text", "v26/steps"):
        program, params, buffers = jf.load_program(PADDLE_MODELS / name, max_loop_steps=8)
        with np.load(PADDLE_MODELS / name / "expected.npz") as saved:
            feeds = {key[3:]: saved[key] for key in saved if key.startswith("in/")}
        yield name, with_gradient(program, params, buffers, **feeds)


def tdm() -> jf.tdm.TDM:
    return jf.tdm.TDM(jf.tdm.Tree.balanced(ITEMS), 16, 8)


def trained(model: nn.Layer, loss_fn: Callable[..., Any], optimizer: Any, *batches: Any) -> Any:
    """The losses, what the steps added to the largest table, and which of its rows moved."""
    params, buffers = weights(model)
    state = jf.TrainState.create(params, buffers, optimizer, jax.random.key(1))
    step, losses = jf.minimize(model, loss_fn, optimizer), []
    with jax.default_matmul_precision("highest"):
        for batch in zip(*batches, strict=True):
            state, loss = step(state, *batch)
            losses.append(loss)
    step.check()
    table = max(params, key=lambda key: params[key].size)
    moved = np.asarray(state.params[table]) - np.asarray(params[table])
    return np.array(losses), moved, moved.any(axis=1)


def sparse_steps(folder: Path) -> Answers:
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Embedding(ITEMS, 16, sparse=True), nn.Linear(16, 1))
    ids, targets = rng.zipf(1.3, (4, 512)) % ITEMS, normal(4, 512, 1)  # many ids repeat
    # Adam's usual epsilon would turn the rounding of a tiny gradient into a whole step.
    adam = jf.optimizer.Adam(0.1, epsilon=1e-3)
    for name, optimizer in {"Adam": adam, "Momentum": jf.optimizer.Momentum(0.1, 0.9)}.items():
        yield name, trained(model, lambda net, x, y: F.mse_loss(net(x), y), optimizer, ids, targets)
    batches = normal(4, 64, 16), rng.integers(0, ITEMS, (4, 64))
    yield "TDM", trained(tdm(), lambda net, *batch: net.loss(*batch), adam, *batches)


def search(folder: Path) -> Answers:
    model = tdm()
    params, buffers = weights(model, scale=0.5)
    # The last limit on memory is so low that an accelerator, too, searches in several blocks.
    for count, limit in ((1, 2**27), (1000, 2**27), (700, 2**16)):
        with (
            jax.default_matmul_precision("highest"),
            mock.patch("jaxfluid.tdm._search.ACCELERATOR_ELEMENTS", limit),
        ):
            items, scores = jf.tdm.search(model, params, buffers, normal(count, 16), k=10)
        # Near-ties can fall either way at the edge of the beam, which moves single scores.
        yield f"{count} at once", {"ranking": items, "scores": np.median(scores, axis=0)}


def checkpoints(folder: Path) -> Answers:
    """Opens what the CPU saved, and what this backend saves of that."""
    if not (saved := folder / "checkpoint").exists():
        model, optimizer = tdm(), jf.optimizer.Adam(0.1)
        state = jf.TrainState.create(*weights(model), optimizer, jax.random.key(1))
        large = normal(3000, 3000)
        jf.save({"state": state, "large": large, "half": large[:9].astype(jnp.bfloat16)}, saved)
    loaded = jf.load(saved)
    jf.save(jax.device_put(loaded), folder / "again")
    for name, tree in {"loaded": loaded, "saved again": jf.load(folder / "again")}.items():
        yield name, [_bytes(leaf) for leaf in jax.tree.leaves(tree)]


def _bytes(leaf: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)
    return np.ravel(np.asarray(jax.random.key_data(leaf) if is_key else leaf)).view(np.uint8)


def exports(folder: Path) -> Answers:
    """Runs what the CPU exported, and what this backend exports."""
    model, spec = convnet(), [jf.InputSpec([None, 3, 16, 16], "float32", name="x")]
    for name, path in {"the CPU's": folder / "export", "its own": folder / "own"}.items():
        if name == "its own" or not path.exists():
            arguments = jf.to_static(model), *weights(model), path
            jf.save_program(*arguments, input_spec=spec, precision="highest")
        program, params, buffers = jf.load_program(path)
        run = partial(program.train(), key=jax.random.key(1))
        yield name, with_gradient(run, params, buffers, x=normal(5, 3, 16, 16))


TOPICS = {
    "Layers": layers,
    "Repeats and ties": repeats_and_ties,
    "Paddle's programs": paddle_programs,
    "Sparse steps": sparse_steps,
    "Search": search,
    "Checkpoints": checkpoints,
    "Exports": exports,
}


def arrays(topic: str, folder: Path) -> dict[str, np.ndarray]:
    """Every array of one topic's answers, by a name that says where it is from."""
    return {
        f"{name} {jax.tree_util.keystr(path)}": np.asarray(leaf)
        for name, answer in TOPICS[topic](folder)
        for path, leaf in jax.tree.leaves_with_path(answer)
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for topic in sys.argv[2:] or TOPICS:
        np.savez(folder / f"{topic}.npz", **arrays(topic, folder))
