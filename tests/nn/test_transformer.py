"""Decoding with caches, and the parts of the Transformer. Paddle's values are in cases.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfluid as jf
from jaxfluid import nn
from tests.nn.parity import values

pytestmark = pytest.mark.usefixtures("compile_quickly")

SRC, TGT = values("src", (2, 2, 4)), values("tgt", (2, 3, 4))
CAUSAL = np.tril(np.ones((3, 3), bool))


def params_of(model):
    return {k: values(k, v.shape) / 2 for k, v in nn.as_model(model).variables.params.items()}


@pytest.mark.parametrize(
    ("model", "others"),
    [
        (nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 3), 2), [SRC]),
        (nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 3), 1, nn.LayerNorm(4)), []),
    ],
)
def test_step_by_step_equals_the_masked_whole(model, others):
    def both(net, x):
        first, cache = net(x[:, :2], *others, CAUSAL[:2, :2], cache=net.gen_cache(SRC))
        last, _ = net(x[:, 2:], *others, cache=cache)
        return jnp.concatenate([first, last], 1), net(x, *others, CAUSAL)

    run = jax.jit(lambda params: jf.apply(model, params, {}, TGT, method=both)[0])
    np.testing.assert_allclose(*run(params_of(model)), 1e-4, 1e-5)


def test_a_cache_passes_in_and_out_of_a_program_in_the_compute_dtype():
    model = nn.MultiHeadAttention(4, 2, compute_dtype="bfloat16")
    params, program = params_of(model), jf.to_static(model).eval()
    cache, _ = jf.apply(model, params, {}, TGT, method="gen_cache")
    for steps in (1, 2):
        (_, cache), _ = program(params, {}, TGT[:, :1], cache=cache)
        assert type(cache) is model.Cache
        assert (cache.k.shape, cache.v.dtype) == ((2, 2, steps, 2), jnp.bfloat16)


def test_custom_parts_have_the_keys_of_the_standard_ones():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 3), 1, nn.LayerNorm(4))
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 3), 1, nn.LayerNorm(4))
    model = nn.Transformer(custom_encoder=encoder, custom_decoder=decoder)
    params = params_of(nn.Transformer(4, 2, 1, 1, 3))
    assert list(params_of(model)) == list(params)
    assert jax.eval_shape(lambda: jf.apply(model, params, {}, SRC, TGT)[0]).shape == TGT.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net(TGT, SRC, cache=net.gen_cache(SRC[:1])), r"\(2, 2, steps, 2\)"),
        (lambda net: net(TGT, SRC, cache=net.gen_cache(SRC, do_zip=True)), "2 items for 1 layers"),
        (lambda net: net(TGT, SRC, cache=[net.gen_cache(SRC)[0][0]]), "the pair"),
        (lambda net: net(TGT, SRC, cache=[(SRC, SRC)]), "from gen_cache"),
        (lambda net: net(TGT, None), "encoder's output"),
        (lambda net: net(TGT[0], SRC), "needs a query"),
    ],
)
def test_wrong_inputs_are_explained(call, message):
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 3), 1)
    with pytest.raises(jf.JaxfluidError, match=message):
        jax.eval_shape(lambda: jf.apply(model, params_of(model), {}, method=call))
