import jax
import numpy as np

import jaxfluid as jf
from jaxfluid import nn

KEY = jax.random.key(0)


def test_a_program_matches_eager_in_each_mode_and_keeps_gradients_sparse():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Dropout(0.5), nn.Linear(4, 2))
    params, buffers = jf.init(model, KEY)
    ids, program = np.array([1, 1, 5]), jf.to_static(model)
    for variant, training in ((program.eval(), False), (program, True)):
        expected, _ = jf.apply(model, params, buffers, ids, training=training, key=KEY)
        np.testing.assert_allclose(variant(params, buffers, ids, key=KEY)[0], expected, atol=1e-6)
    _, grads = jf.value_and_grad(lambda p: program.eval()(p, buffers, ids)[0].sum())(params)
    assert grads["0.weight"].rows.tolist() == [1, 1, 5]
