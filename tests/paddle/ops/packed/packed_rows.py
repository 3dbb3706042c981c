"""Programs on packed sequences. Paddle 2.6 has lost most of their layers, so they name the ops."""

import numpy as np
import paddle
from row import Row, given, real, whole

IS_FLUID = paddle.__version__.startswith("1.")
if IS_FLUID:
    from paddle import fluid
else:
    from paddle import base as fluid

    paddle.enable_static()

LENGTHS, FULL = [3, 0, 1, 4], [3, 1, 4]
NESTED = [[1, 3], LENGTHS]
SPARE_OUTPUTS = {
    "gru": "BatchGate BatchResetHiddenPrev BatchHidden",
    "lstm": "BatchGate BatchCellPreAct",
    "lstmp": "BatchGate BatchCellPreAct BatchHidden",
    "linear_chain_crf": "Alpha EmissionExps TransitionExps",
    "sequence_pool": "MaxIndex",
}


def op(kind, outputs="Out", dtype=None, **given):
    """The results of an op. Keywords that start with a capital are inputs, others attributes."""
    helper = fluid.layer_helper.LayerHelper(kind)
    inputs = {slot: value for slot, value in given.items() if slot[0].isupper()}
    first = next(iter(inputs.values()))
    dtype = dtype or (first[0] if isinstance(first, list) else first).dtype
    slots = [*outputs.split(), *SPARE_OUTPUTS.get(kind, "").split()]
    made = {slot: helper.create_variable_for_type_inference(dtype) for slot in slots}
    attributes = {name: value for name, value in given.items() if name not in inputs}
    helper.append_op(type=kind, inputs=inputs, outputs=made, attrs=attributes)
    return [made[slot] for slot in outputs.split()]


def packed(spec, *lod):
    spec.lod, spec.declared = list(lod), [None, *spec.declared[1:]]
    return spec


def rows(width, *lod):
    return packed(real(sum(lod[-1]), width), *lod)


def ids(*lod, high=3):
    return packed(whole(sum(lod[-1]), 1, high=high), *lod)


def weight(*shape):
    return real(*shape, low=-1.0, high=1.0)


def pools(x, kinds="AVERAGE SUM SQRT MAX LAST FIRST"):
    return [op("sequence_pool", X=x, pooltype=kind, pad_value=0.5)[0] for kind in kinds.split()]


def conv(x, w, start, **more):
    return op("sequence_conv", X=x, Filter=w, contextStart=start, contextLength=3, **more)


def gru(x, w, **more):
    return op("gru", "Hidden", Input=x, Weight=w, **more)


def lstm(x, w, b, **more):
    return op("lstm", "Hidden Cell", Input=x, Weight=w, Bias=b, **more)


def lstmp(x, w, b, p, **more):
    return op("lstmp", "Projection Cell", Input=x, Weight=w, Bias=b, ProjWeight=p, **more)


def without_gradient(*values):
    """Only the first value gets a gradient.

    Paddle passes none back from an LSTM's cells or a `gru_unit`'s gates, and a wrong one to a
    filter whose window lies wholly after a sequence.
    """
    for value in values[1:]:
        value.stop_gradient = True
    return list(values)


def crf(x, w, label, **more):
    given = {"Emission": x, "Transition": w, **more}
    return [
        *op("linear_chain_crf", "LogLikelihood", "float32", Label=label, **given),
        *op("crf_decoding", "ViterbiPath", "int64", **given),
        *op("crf_decoding", "ViterbiPath", "int64", Label=label, **given),
    ]


def pad(x, value, length):
    padded, lengths = op("sequence_pad", "Out Length", X=x, PadValue=value, padded_length=length)
    lengths.desc.set_dtype(fluid.core.VarDesc.VarType.INT64)
    lengths.stop_gradient = value.stop_gradient = True
    return [padded, lengths, *op("sequence_unpad", X=padded, Length=lengths)]


def patches(x, **more):
    return op("im2sequence", X=x, kernels=[2, 3], strides=[2, 1], paddings=[1, 0, 0, 1], **more)


def tagger(words):
    """The shape of LAC: two-way GRUs under a CRF."""
    layers = fluid.layers
    x = layers.embedding(words, [12, 3])
    x = layers.concat(
        [layers.dynamic_gru(layers.fc(x, 9), 3, is_reverse=r) for r in (False, True)], 1
    )
    scores = layers.fc(x, 4)
    layers.create_parameter([6, 4], "float32", "crfw")
    return [layers.crf_decoding(scores, fluid.ParamAttr("crfw")), scores]


def click_model(query, history, dense):
    """The shape of a CTR model: pooled slots of ids, beside dense features."""
    layers = fluid.layers
    slots = [
        fluid.nets.sequence_conv_pool(layers.embedding(query, [12, 3]), 4, 3, act="tanh"),
        layers.sequence_pool(layers.embedding(history, [12, 3]), "sum"),
    ]
    return [
        layers.fc(layers.fc(layers.concat([*slots, dense], 1), 5, act="relu"), 2, act="softmax")
    ]


MANY = [3, 1, 0, 5, 2, 2, 7, 1, 4, 3, 6, 2]  # more than a block of a CPU's loop
ROWS = {
    "pool": Row(pools, rows(2, LENGTHS)),
    "pool_nested": Row(
        lambda x: pools(*pools(x, "SUM"), "MAX") + pools(x, "LAST"), rows(2, *NESTED)
    ),
    "pool_ties": Row(
        lambda x: pools(x, "MAX"), packed(given([[1], [2], [2], [0], [0]], "float32"), [3, 2]),
        until=1,
    ),
    "reset": Row(
        lambda x, y, offsets: [
            *op("lod_reset", X=x, Y=y, append=False),
            *op("lod_reset", X=x, Y=offsets, append=False),
            *op("lod_reset", X=x, target_lod=[0, 2, 2, 8], append=False),
            *op("lod_reset", X=y, target_lod=list(range(9)), append=True),
        ],
        real(-8, 2), ids(*NESTED), given([0, 5, 8], "int32"), grad=False,
    ),
    "expand": Row(
        lambda x, outer, sequences, y, flat: [
            *op("sequence_expand", X=x, Y=y),
            *op("sequence_expand", X=outer, Y=y, ref_level=0),
            *op("sequence_expand", X=sequences, Y=y, ref_level=1),
            *op("sequence_expand_as", X=x, Y=flat),
        ],
        real(-4, 2), real(-2, 2), rows(2, [2, 1, 0, 3]), ids(*NESTED), ids([1, 2, 1, 3]),
    ),
    "conv": Row(
        lambda x, w, full, ahead: [
            *without_gradient(*conv(x, w, -1), *conv(x, w, 1)),
            *op("row_conv", X=full, Filter=ahead),
        ],
        rows(2, LENGTHS), weight(6, 3), rows(2, FULL), weight(3, 2),
    ),
    "conv_trained_edges": Row(
        lambda x, w, edges: conv(x, w, -1, PaddingData=edges, paddingTrainable=True),
        rows(2, LENGTHS), weight(6, 3), weight(2, 2), until=1,
    ),
    "row_conv_dense": Row(
        lambda x, w: op("row_conv", X=x, Filter=w), real(-2, 4, 2), weight(3, 2), until=1
    ),
    "moves": Row(
        lambda x, y, scores, offset, length: [
            *op("sequence_softmax", X=scores),
            *op("sequence_reverse", "Y", X=x),
            *op("sequence_concat", X=[x, y]),
            *op("sequence_reshape", X=x, new_dim=1),
            *op("sequence_slice", X=x, Offset=offset, Length=length),
        ],
        rows(2, FULL), rows(2, [0, 2, 1]), rows(1, FULL), given([[1], [0], [1]]),
        given([[2], [1], [2]]),
    ),
    "pad": Row(
        lambda x, one, row: pad(x, one, -1) + pad(x, row, 5), rows(2, LENGTHS), real(1), real(2)
    ),
    "scatter": Row(
        lambda x, i, added: op("sequence_scatter", X=x, Ids=i, Updates=added),
        real(-4, 3), ids(LENGTHS), rows(1, LENGTHS),
    ),
    "ids": Row(
        lambda x, nested, blanks, padded, lengths: [
            *op("sequence_enumerate", X=x, win_size=3, pad_value=9),
            *op("sequence_erase", X=nested, tokens=[0, 5]),
            *op("ctc_align", "Output", Input=x, blank=1),
            *op("ctc_align", "Output", Input=x, merge_repeated=False),
            *op("ctc_align", "Output", Input=blanks),
            *op(
                "ctc_align", "Output OutputLength", Input=padded, InputLength=lengths,
                padding_value=7,
            ),
        ],
        ids([6, 0, 1, 7]), ids(*NESTED), ids([2, 1], high=1), whole(-3, 5), given([[5], [0], [3]]),
        grad=False,
    ),
    "hash": Row(
        lambda *xs: [op("hash", X=x, num_hash=2, mod_by=100003)[0] for x in xs],
        packed(whole(3, 5, low=-9, high=2**40), [2, 1]),
        packed(whole(3, 3, low=-9, high=99, dtype="int32"), [2, 1]),
        grad=False, until=1,
    ),
    "patches": Row(patches, real(-2, 2, 4, 4)),
    "patches_of_sizes": Row(
        lambda x, sizes: patches(x, Y=sizes, out_stride=[2, 2]),
        real(-2, 2, 4, 4), given([[8, 5], [3, 7]], "float32"), grad=False, until=1,
    ),
    "gru": Row(
        lambda x, w, b, h: [
            *gru(x, w, Bias=b),
            *gru(x, w, H0=h, is_reverse=True, origin_mode=True, activation="relu"),
        ],
        rows(6, MANY), weight(2, 6), weight(1, 6), real(-12, 2),
    ),
    "lstm": Row(
        lambda x, w, b, short, h, c: [
            *without_gradient(*lstm(x, w, b, H0=h, C0=c, candidate_activation="relu")),
            *without_gradient(*lstm(
                x, w, short, use_peepholes=False, is_reverse=True, cell_activation="identity"
            )),
        ],
        # With an empty sequence, Paddle's gradients here read memory that it has not set.
        rows(8, FULL), weight(2, 8), weight(1, 14), weight(1, 8), real(-3, 2), real(-3, 2),
    ),
    "lstmp": Row(
        lambda x, w, b, p: without_gradient(*lstmp(x, w, b, p)),
        rows(12, [5]), weight(2, 12), weight(1, 21), weight(3, 2), until=1,
    ),
    "lstmp_clipped": Row(
        lambda x, w, b, p: lstmp(x, w, b, p, cell_clip=0.5, proj_clip=0.1, proj_activation="relu"),
        rows(12, [5]), weight(2, 12), weight(1, 21), weight(3, 2), grad=False, until=1,
    ),
    "units": Row(
        lambda x, h, w, b, gates: [
            *without_gradient(*op(
                "gru_unit", "Hidden ResetHiddenPrev Gate", Input=x, HiddenPrev=h, Weight=w, Bias=b
            )),
            *op("lstm_unit", "H C", X=gates, C_prev=h, forget_bias=0.5),
        ],
        real(-3, 6), real(-3, 2), weight(2, 6), weight(1, 6), real(-3, 8), until=1,
    ),
    "crf": Row(crf, rows(3, MANY), real(5, 3), ids(MANY)),
    "crf_padded": Row(
        lambda x, w, label, length: crf(x, w, label, Length=length),
        real(-4, 5, 3), real(5, 3), whole(-4, 5), given(np.array(LENGTHS)[:, None]), until=1,
    ),
    "tagger": Row(tagger, ids([4, 1, 6], high=12), until=1),
    "click_model": Row(
        click_model, ids(FULL, high=12), ids([2, 0, 5], high=12), real(-3, 2), until=1
    ),
}  # fmt: skip
