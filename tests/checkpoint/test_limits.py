import functools
import json

import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxfluid import checkpoint
from jaxfluid.checkpoint import _manifest
from jaxfluid.errors import ArgumentError, FormatError, StorageError


def nested(depth):
    return functools.reduce(lambda tree, _: {"a": tree}, range(depth), 7)


def rewrite_manifest(folder, change):
    """Saves one array, and changes the manifest's text with its checksum kept right."""
    checkpoint.save([np.ones(4, "f4")], folder)
    record = json.loads((folder / _manifest.NAME).read_text())
    del record["checksum"]
    (folder / _manifest.NAME).write_bytes(_manifest._seal(change(record)[1:].encode()))


def test_depth_is_limited_on_saving(tmp_path):
    checkpoint.save(nested(256), tmp_path, metadata=nested(256))
    for tree, metadata in ((nested(257), None), (1, nested(257))):
        with pytest.raises(ArgumentError, match="limit of 256"):
            checkpoint.save(tree, tmp_path, metadata=metadata)
    assert checkpoint.load(tmp_path) == checkpoint.read_metadata(tmp_path) == nested(256)


def test_a_stored_tree_opens_past_that_limit_and_up_to_pythons(tmp_path):
    def deepen(depth, record):
        tree = '{"type": "dict", "items": [["a", ' * depth + "7" + "]]}" * depth
        return json.dumps(record | {"tree": "TREE"}).replace('"TREE"', tree)

    rewrite_manifest(tmp_path, functools.partial(deepen, 280))
    assert checkpoint.load(tmp_path) == nested(280)
    for depth in (1000, 100_000):
        rewrite_manifest(tmp_path, functools.partial(deepen, depth))
        with pytest.raises(FormatError, match="recursion limit"):
            checkpoint.load(tmp_path)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ([2**40], "has 16 bytes instead of"),
        ([2**40, 2**40], "over the limit"),
        ([1] * 65, "over 64 axes"),
    ],
)
def test_a_shape_is_checked_before_it_is_given_memory(tmp_path, shape, words):
    def enlarge(record):
        array = record["arrays"]["0"]
        array["shape"] = array["chunk_shape"] = shape
        return json.dumps(record)

    rewrite_manifest(tmp_path, enlarge)
    for read in (checkpoint.load, checkpoint.verify):
        with pytest.raises(FormatError, match=words):
            read(tmp_path)


def test_one_stored_array_is_one_leaf(tmp_path):
    def repeat(record):
        record["tree"]["items"].append([1, record["tree"]["items"][0][1]])
        return json.dumps(record)

    rewrite_manifest(tmp_path, repeat)
    with pytest.raises(FormatError, match="used twice"):
        checkpoint.load(tmp_path)


def test_a_save_larger_than_the_disk_is_refused_but_an_empty_array_is_not(tmp_path):
    checkpoint.save(np.empty((0, 2**55), "f4"), tmp_path)
    with pytest.raises(StorageError, match="the disk has"):
        checkpoint.save(np.broadcast_to(1.0, 2**55), tmp_path)
    assert checkpoint.load(tmp_path).shape == (0, 2**55)


def test_stock_orbax_may_pack_zeros_but_not_claim_more(tmp_path):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    ocp.Checkpointer(handler).save(folder := tmp_path / "c", {"w": np.zeros(2**22)})
    assert checkpoint.load(folder)["w"].shape == (2**22,)
    header = json.loads((folder / "w/.zarray").read_text())
    for claim in ("shape", "chunks"):
        (folder / "w/.zarray").write_text(json.dumps(header | {claim: [2**30]}))
        with pytest.raises(FormatError, match="limit of 40,000 times"):
            checkpoint.load(folder)
    index = json.loads((folder / "_METADATA").read_text())
    index["tree_metadata"]["('w',)"]["key_metadata"] *= 10_000
    (folder / "_METADATA").write_text(json.dumps(index))
    with pytest.raises(FormatError, match="recursion limit"):
        checkpoint.load(folder)
