"""The models of benchmarks/training.py, written once for jaxfluid's and Paddle's `nn`."""

WORDS, WIDTH, LEARNING_RATE = 10_000, 200, 0.001


def mlp(nn):
    return [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]


def lenet(nn):
    return [
        *(nn.Conv2D(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(6, 16, 5), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)),
    ]


def lstm(nn):
    return [nn.Embedding(WORDS, WIDTH), nn.LSTM(WIDTH, WIDTH, 2), nn.Linear(WIDTH, WORDS)]


LAYERS = {"MLP": mlp, "LeNet": lenet, "LSTM": lstm}


def logits(layers, x):
    """`[samples, classes]`, from running the layers in turn."""
    for layer in layers:
        x = layer(x)
        x = x[0] if isinstance(x, tuple) else x  # an LSTM also gives its last states
    return x.reshape([-1, x.shape[-1]])
