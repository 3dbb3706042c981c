import jax
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid.errors import ArgumentError, CaptureError
from jaxfluid.tdm import TDM, TdmTrainer, Tree, load_config, search
from tests.tdm.project import WIDTH, write_config, write_project
from tests.tdm.trees import random_params

pytestmark = pytest.mark.usefixtures("compile_quickly")


@pytest.mark.slow
def test_a_config_exports_the_search(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = ["dirname=served", "epoch_interval=4", "feed_varnames=[q]", "fetch_varnames=[id, p]"]
    overrides = [f"train.save.inference.{key}" for key in keys]
    trainer = TdmTrainer.from_config(write_project(tmp_path, "fleetrec"), overrides, quiet=True)
    state = trainer.run()
    assert [path.name for path in trainer.context["programs"]] == ["0", "2"]
    program, params, buffers = jf.load_program("served/2")
    assert program.model.fetch_names == ("id", "p")
    queries = 2 * np.eye(4, WIDTH, dtype="float32")
    found, _ = program(params, buffers, q=queries)
    expected = search(trainer.model, state.params, state.buffers, queries, 2)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(CaptureError, match="no gradient"):
        jax.grad(lambda params: program(params, buffers, queries)[0][1].sum())(params)


def test_an_exported_search_takes_any_batch(tmp_path):
    model = TDM(Tree.balanced(16, branching=4), 3, 4)
    params, buffers = random_params(model), model.tree.buffers()

    def top_two(queries):
        return search(model, params, buffers, queries, 2)

    jf.save_program(top_two, {}, {}, tmp_path, [jf.InputSpec([None, 3])], gradient=False)
    program, _, _ = jf.load_program(tmp_path)
    queries = np.random.default_rng(0).normal(size=(300, 3)).astype("float32")
    expected = np.array(top_two(queries))
    for count in (1, 300):
        found, _ = program({}, {}, queries[:count])
        np.testing.assert_allclose(found, expected[:, :count], atol=1e-6)


@pytest.mark.parametrize("key", ["feed_varnames", "fetch_varnames"])
def test_too_many_names_are_refused(tmp_path, key):
    overrides = ["runner.0.save_inference_path=out", f"runner.0.save_inference_{key}=[a, b, c]"]
    with pytest.raises(ArgumentError, match=f"runner.learn.save_inference_{key}"):
        load_config(write_config(tmp_path, "paddlerec"), overrides)
