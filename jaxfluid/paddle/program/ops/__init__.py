"""The entries of the op table; importing a module here registers its ops."""

from jaxfluid.paddle.program.ops import (
    _activation,
    _constants,
    _conv,
    _elementwise,
    _gather,
    _image,
    _norm,
    _products,
    _reduce,
    _sequence,
    _shape,
    _slice,
)
