"""One of two processes, whose loaders have three batches and two.

The second gets SIGTERM in epoch 1, on which both stop. They resume, and it is killed in epoch 3.
"""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import jax
import numpy as np

import jaxfluid as jf
from jaxfluid import nn

RNG = np.random.default_rng(0)
IDS, TARGETS = RNG.integers(0, 13, 19), RNG.normal(size=19).astype(np.float32)
SHARES = [[(0, 5), (8, 12), (16, 19)], [(5, 8), (12, 16)]]
JOINED = [(0, 8), (8, 16), (16, 19)]
SIGNALS = {1: signal.SIGTERM, 3: signal.SIGKILL}


class Net(nn.Layer):
    def setup(self):
        self.embed, self.norm = nn.Embedding(13, 4, sparse=True), nn.BatchNorm1D(4)

    def __call__(self, ids):
        return self.norm(self.embed(ids)).sum(1)


def squared_error(net, ids, targets):
    return ((net(ids) - targets) ** 2).mean()


def batches(epoch):
    if epoch in SIGNALS and jax.process_index() == 1:
        os.kill(os.getpid(), SIGNALS.pop(epoch))
    for start, stop in JOINED if jax.process_count() == 1 else SHARES[jax.process_index()]:
        yield IDS[start:stop], TARGETS[start:stop]


def trainer(folder):
    return jf.Trainer(
        Net(),
        squared_error,
        jf.optimizer.Adam(0.01, epsilon=1e-3),
        batches,
        eval_data=(IDS, TARGETS),
        eval_interval=1,
        epochs=4,
        save_dir=folder and folder / "checkpoints",
        save_inference_path=folder and folder / "programs",
        save_inference_interval=2,
        save_inference_input_spec=[jf.InputSpec([None], "int32")],
        mesh=jf.sharding.Layout(shard_tables=True),
    )


def listening():
    """The IPv4 addresses on which this process listens, and any IPv6 ones in hexadecimal."""
    own = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    tables = (table.read_text() for table in Path("/proc/self/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table.splitlines())
    found = {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
    ipv4 = (text.removeprefix("0000000000000000FFFF0000") for text in found)
    return sorted({socket.inet_ntoa(bytes.fromhex(t)[::-1]) if len(t) == 8 else t for t in ipv4})


if __name__ == "__main__":
    jf.distributed.initialize()
    stopped = trainer(Path(sys.argv[1]))
    signal.signal(signal.SIGTERM, lambda *_: None)
    with contextlib.suppress(jf.errors.TrainingError):
        stopped.run()
    step, number = int(stopped.context["state"].step), stopped.context["signal"]
    print(f"stopped={stopped.interrupted} step={step} signal={number}", flush=True)
    if sys.platform == "linux":
        print(f"listening={listening()}", flush=True)
    trainer(Path(sys.argv[1])).run(resume=True)
