"""Every file that real Paddle wrote for the reference data loads exactly."""

import hashlib
import json

import jax
import jax.numpy as jnp
import numpy as np

import jaxfluid as jf


def flat(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}


def assert_exact(loaded, folder, expected_file, case):
    expected, loaded = dict(np.load(folder / expected_file)), flat(loaded)
    for key in case.get("bfloat16", ()):
        expected[key] = expected[key].astype(jnp.bfloat16)
    arrays = {key: leaf for key, leaf in loaded.items() if isinstance(leaf, np.ndarray)}
    assert arrays.keys() == expected.keys(), folder
    for key, array in expected.items():
        np.testing.assert_array_equal(arrays[key], array, strict=True, err_msg=f"{folder} {key}")
    return {key: leaf for key, leaf in loaded.items() if key not in arrays}


def test_every_case_of_paddle_files(shared_data):
    files = sorted((shared_data / "paddle-files").glob("*/case.json"))
    assert len(files) >= 27
    for file in files:
        case, folder = json.loads(file.read_text()), file.parent
        loaded = jf.load(folder / case["load"], names=case.get("names"))
        if case["format"] == "selected_rows":
            assert (loaded.rows.tolist(), loaded.height) == (case["rows"], case["height"])
            loaded = {"table": loaded.values}
        elif isinstance(loaded, np.ndarray):
            loaded = {"tensor": loaded}
        assert assert_exact(loaded, folder, "expected.npz", case) == case.get("values", {}), folder
        if (folder / "expected_pdopt.npz").exists():
            assert_exact(jf.load(folder / "model.pdopt"), folder, "expected_pdopt.npz", case)


def test_every_digest_of_paddle_models(shared_data):
    files = sorted((shared_data / "paddle-models").glob("*/digest.json"))
    assert files
    for file in files:
        state = jf.load(file.parent / json.loads(file.with_name("case.json").read_text())["load"])
        digests = {
            key: [str(array.dtype), list(array.shape), hashlib.sha256(array).hexdigest()]
            for key, array in state.items()
        }
        assert digests == json.loads(file.read_text()), file


def test_an_export_opens_from_its_folder_its_prefix_or_either_file(shared_data):
    for folder in sorted((shared_data / "paddle-exports").iterdir()):
        expected = jf.load(folder / "model")
        for path in (folder, *(p for p in folder.glob("model.*") if p.suffix != ".info")):
            assert jax.tree.all(jax.tree.map(np.array_equal, jf.load(path), expected)), path


def test_pickled_decays_go_on_with_paddles_rates(shared_data):
    optimizer = jf.optimizer.SGD(1.0)
    for name in ("v18_seed000", "v18py2_seed000"):
        folder = shared_data / "paddle-files" / name
        expected = json.loads((folder / "case.json").read_text())["optimizers"]
        state_dict, decays = jf.load_persistables(folder / "save_dir")
        assert state_dict.keys() == np.load(folder / "expected.npz").keys()
        assert decays.keys() == expected.keys()
        for key, saved in decays.items():
            state = jf.optimizer.with_schedule(optimizer.init({}), saved)
            for rate in expected[key]["next_values"]:
                np.testing.assert_allclose(jf.optimizer.current_lr(state), rate, 1e-5, err_msg=key)
                _, state = optimizer.update({}, state)
