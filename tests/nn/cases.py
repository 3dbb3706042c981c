"""The parity table of dense, recurrent and attention layers, activations and losses."""

import numpy as np

from tests.nn.parity import Case, values

FLUID = "1.8.5"
IDS = np.array([[1, 4, 0], [4, 2, 1]])
LABELS = np.array([2, 0, 1, 2])
LENGTHS = np.array([2, 3])
BINARY = np.array([[0, 1, 1], [1, 0, 0]])
PROBABILITIES = np.array([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]], np.float32)
WEIGHTS = np.array([0.5, 2.0, 1.0], np.float32)
VISIBLE = np.array([[1, 1, 0], [1, 0, 1]], bool)[:, None, None]
# Includes the kinks, where Paddle's choice of slope counts.
POINTS = np.array([[-25, -3.5, -1, -0.3, 0], [0.4, 1, 2.5, 6, 25]], np.float32)

ACTIVATIONS = [
    ("ReLU",), ("ReLU6",), ("LeakyReLU",), ("LeakyReLU", 0.2), ("ELU", 0.5), ("SELU",), ("GELU",),
    ("GELU", True), ("Sigmoid",), ("LogSigmoid",), ("Tanh",), ("Silu",), ("Swish",), ("Mish",),
    ("Softplus",), ("Softplus", 2, 3), ("Softsign",), ("Hardtanh", -0.5, 2.0), ("Hardsigmoid",),
    ("Hardswish",), ("Softmax", 0), ("LogSoftmax",),
]  # fmt: skip


def layer(spec, *inputs, **options):
    """The case of `nn.<kind>(*args, **kwargs)`, given `(kind, *args)` and then maybe `kwargs`."""
    kind, *args = spec
    kwargs = args.pop() if args and isinstance(args[-1], dict) else {}
    words = [kind, *map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
    return Case(
        " ".join(words), lambda nn, F: getattr(nn, kind)(*args, **kwargs), *inputs, **options
    )


def function(name, call, *inputs, **options):
    """The case of `call(F, *inputs)`."""
    return Case(name, lambda nn, F: lambda *arrays: call(F, *arrays), *inputs, **options)


def fixed(array):
    """`array` cut off from gradients, which Paddle does not give to labels and weights."""
    if hasattr(array, "detach"):
        return array.detach()
    import jax

    return jax.lax.stop_gradient(array)


def with_fixed(loss, x, *others):
    return loss(x, *(fixed(other.astype("float32")) for other in others))


def activations(nn, F):
    """All in one case, which compiles once."""
    layers = [getattr(nn, kind)(*args) for kind, *args in ACTIVATIONS]
    return lambda *xs: [layers[i](x) for i, x in enumerate(xs)]


def padded(kind, depth, *states):
    """A bidirectional stack with lengths, against Paddle's step-by-step loop.

    With lengths, the gradients of Paddle's fused CPU kernel disagree with that loop's.
    """

    def build(nn, F):
        return getattr(nn, kind)(3, 2, depth, "bidirect")

    def unfused(nn, F):
        stack = build(nn, F)
        stack.could_use_cudnn = False
        if kind == "GRU":  # its stack fails to split the states, so call the only layer
            stack.forward = stack[0].forward
        return stack

    def call(stack, x, lengths, real, *first):
        y, last = stack(x, first or None, lengths)
        return y * real.astype("float32"), last[0], last[1]  # the loop does not zero padding

    real = np.arange(3)[:, None] < LENGTHS[:, None, None]
    inputs = ((2, 3, 3), LENGTHS, real, *states)
    return Case(f"{kind} padded", build, *inputs, call=call, paddle=unfused)


def encoder(nn, F):
    block = nn.TransformerEncoderLayer(4, 2, 3, activation="gelu", normalize_before=True)
    return nn.TransformerEncoder(block, 2, nn.LayerNorm(4))


def decoder(nn, F):
    block = nn.TransformerDecoderLayer(
        4, 2, 3, normalize_before=True, bias_attr=(None, False, None)
    )
    return nn.TransformerDecoder(block, 1, nn.LayerNorm(4))


def attend_with_caches(attention, x, memory):
    y, weights, cache = attention(x, cache=attention.Cache(*attention.compute_kv(memory, memory)))
    static = attention.gen_cache(memory, memory, attention.StaticCache)
    return y, weights, cache, attention(x, cache=static)


def grown(nn, F):
    layers = nn.LayerList()
    layers.append(nn.Linear(2, 1)).extend([nn.Linear(1, 3)])
    layers.insert(-2, nn.Linear(3, 2))
    body = nn.Sequential(nn.Identity(3, act="relu"), nn.Linear(3, 3), nn.Tanh())
    body.add_sublayer("unused", nn.Linear(1, 1))
    parts = nn.LayerDict({"z": layers, "gone": nn.Linear(1, 1)})
    parts["a"] = body
    parts.pop("gone")
    return parts


def run_grown(parts, x):
    for layer in parts["z"][:]:
        x = layer(x)
    return parts["a"][:-1](x)


def normalized(F, x, zeros):
    # Paddle's gradient is off by about `epsilon`, so a large one is compared only in its output.
    floored = F.normalize(fixed(x), 2, 0, 1.5), F.normalize(fixed(zeros))
    return F.normalize(x), F.normalize(x, 1, -1), F.normalize(x, 3, 0), floored


CASES = [
    layer(("Linear", 3, 4), (2, 2, 3)),
    layer(("Linear", 3, 4, {"bias_attr": False}), (3,)),
    layer(
        ("Linear", {"input_dim": 3, "output_dim": 4, "act": "softmax", "dtype": "float32"}),
        (2, 3),
        release=FLUID,
    ),
    layer(("Linear", 3, 4, {"act": "hard_sigmoid"}), (2, 3), release=FLUID),
    layer(("Embedding", 5, 2, -1), IDS),
    layer(("Embedding", {"size": [5, 2], "is_sparse": True}), IDS, release=FLUID),
    layer(("Dropout", 0.25, {"mode": "downscale_in_infer"}), (2, 3)),
    layer(("PReLU",), (2, 3)),
    layer(("PReLU", 3, {"init": 0.1}), (1, 3, 2, 2)),
    Case("activations", activations, *[POINTS] * len(ACTIVATIONS)),
    Case(
        "LayerList",
        lambda nn, F: nn.LayerList([nn.Linear(2, 2), nn.LayerList([nn.Linear(2, 1)])]),
        (1, 2),
        call=lambda layers, x: layers[-1][0](layers[0](x)),
    ),
    layer(("LSTMCell", 3, 2), (2, 3), (2, 2), (2, 2), call=lambda cell, x, h, c: cell(x, (h, c))),
    layer(("GRUCell", 3, 2), (2, 3)),
    layer(("LSTM", 3, 2, {"time_major": True}), (3, 2, 3), training=True),
    layer(("GRU", 3, 2, 2), (2, 3, 3), (2, 2, 2), training=True),
    padded("LSTM", 2, (4, 2, 2), (4, 2, 2)),
    padded("GRU", 1),
    layer(("MultiHeadAttention", 4, 2, 0.0, 3, 2, True), (2, 2, 4), (2, 3, 3), (2, 3, 2), VISIBLE),
    layer(
        ("TransformerEncoderLayer", 4, 2, 3, {"bias_attr": (False, None), "layer_norm_eps": 1e-3}),
        *((2, 3, 4), (3, 3)),
    ),
    Case("TransformerEncoder", encoder, (2, 3, 4), VISIBLE),
    Case(
        "MultiHeadAttention with caches",
        lambda nn, F: nn.MultiHeadAttention(4, 2, need_weights=True),
        *((2, 1, 4), (2, 3, 4)),
        call=attend_with_caches,
    ),
    Case(
        "TransformerDecoder",
        decoder,
        *((2, 2, 4), (2, 3, 4), VISIBLE),
        call=lambda net, x, memory, mask: net(x, memory, None, mask, net.gen_cache(memory)),
    ),
    layer(
        ("Transformer", 4, 2, 1, 1, 3, {"bias_attr": (False, None)}),
        *((1, 3, 4), (1, 2, 4)),
        call=lambda net, src, tgt: net(src, tgt, None, net.generate_square_subsequent_mask(2)),
    ),
    Case("containers that grow", grown, (2, 3), call=run_grown),
    function("normalize", normalized, (2, 3, 2), np.zeros((1, 2), np.float32)),
    layer(
        ("CTCLoss", 1),
        *((4, 2, 3), np.int32([[0, 2], [2, 0]]), np.array([4, 3]), np.array([2, 1])),
    ),
    layer(("CrossEntropyLoss",), (4, 3), LABELS),
    layer(("CrossEntropyLoss", {"reduction": "none"}), (4, 3), LABELS[:, None]),
    layer(("CrossEntropyLoss", {"reduction": "sum"}), (3, 3), np.array([1, -100, 2])),
    layer(("CrossEntropyLoss", {"ignore_index": 2}), (4, 3), LABELS),
    layer(("CrossEntropyLoss", {"axis": 1, "reduction": "none"}), (2, 5, 3), IDS),
    layer(("CrossEntropyLoss", {"label_smoothing": 0.1}), (4, 3), LABELS),
    layer(("CrossEntropyLoss", {"soft_label": True}), (2, 3), PROBABILITIES, call=with_fixed),
    function(
        "cross_entropy weighted",
        lambda F, x, y, w: F.cross_entropy(x, y, fixed(w), ignore_index=1),
        *((4, 3), LABELS, WEIGHTS),
    ),
    function(
        "cross_entropy weighted soft",
        lambda F, x, y, w: F.cross_entropy(x, fixed(y), fixed(w), soft_label=True),
        *((2, 3), PROBABILITIES, WEIGHTS),
    ),
    function(
        "cross_entropy of probabilities",
        lambda F, x, y: F.cross_entropy(F.softmax(x), y, use_softmax=False),
        *((4, 3), LABELS),
    ),
    function(
        "softmax_with_cross_entropy",
        lambda F, x, y: F.softmax_with_cross_entropy(x, y),
        *((4, 3), LABELS[:, None]),
        release=FLUID,
    ),
    function("nll_loss", lambda F, x, y, w: F.nll_loss(x, y, fixed(w), 1), (4, 3), LABELS, WEIGHTS),
    layer(("NLLLoss", {"reduction": "none"}), (2, 5, 3), IDS),
    layer(("MSELoss",), (2, 3), (2, 3)),
    layer(("L1Loss", "sum"), POINTS, np.zeros_like(POINTS)),
    layer(("SmoothL1Loss", "none", 0.5), (2, 3), (2, 3)),
    layer(("BCELoss",), PROBABILITIES, BINARY, call=with_fixed),
    function(
        "binary_cross_entropy_with_logits",
        lambda F, x, y, w, p: F.binary_cross_entropy_with_logits(
            x, y.astype("float32"), fixed(w), "none", fixed(p)
        ),
        *((2, 3), BINARY, WEIGHTS, WEIGHTS[::-1].copy()),
    ),
    layer(("KLDivLoss", "batchmean"), (2, 3), PROBABILITIES * (BINARY > 0), call=with_fixed),
    layer(("MarginRankingLoss", 0.3), (2, 3), (2, 3), np.sign(values("order", (2, 3)))),
]
