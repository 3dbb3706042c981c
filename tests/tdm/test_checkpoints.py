import json

import numpy as np
import pytest

import jaxfluid as jf

pytestmark = pytest.mark.usefixtures("compile_quickly")


def test_search_gives_paddles_top_3(shared_data, tmp_path):
    trained = shared_data / "tdm-demo/trained"
    (tmp_path / "3").symlink_to(trained / "persistables")
    items, scores = jf.tdm.search(
        *jf.tdm.from_paddle(tmp_path), np.load(trained / "queries.npy"), 3
    )
    theirs = np.load(trained / "topk.npy"), np.load(trained / "topk_scores.npy")
    for row, row_scores, expected, expected_scores in zip(
        np.asarray(items), np.asarray(scores), *(x.reshape(-1, 3) for x in theirs), strict=True
    ):
        ours, real = row > 0, expected_scores > 0
        count = ours.sum()
        assert count == real.sum() or 0 in row
        np.testing.assert_array_equal(row[ours], expected[real][:count])
        np.testing.assert_allclose(row_scores[ours], expected_scores[real][:count], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*these keys are not used")
def test_a_config_warm_starts_and_infers_from_paddle(shared_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo = shared_data / "tdm-demo"
    config, folder = demo / "paddlerec.yaml", demo / "trained/persistables"
    settings = [f"workspace={demo}", *(f"runner.{i}.init_model_path={folder}" for i in (0, 1))]
    jf.tdm.infer(config, settings, output="found.jsonl")
    assert json.loads((tmp_path / "found.jsonl").read_text().splitlines()[0])["items"]
    settings += ["runner.0.epochs=1", f"runner.0.save_checkpoint_path={tmp_path}/saved"]
    state = jf.tdm.TdmTrainer.from_config(config, settings, quiet=True).run()
    assert state.opt_state.moments[0].count == 150 + state.step
