"""Special functions, shifts and closeness."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import special

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Tensor, bind
from jaxfluid.paddle.ops._table import OpContext, op


def _of_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(F.floating(x))


for _name, _function in {
    "lgamma": jax.lax.lgamma,
    "digamma": lambda x: jnp.where(x == 0, jnp.copysign(jnp.inf, -x), jax.lax.digamma(x)),
    "erfinv": jax.lax.erf_inv,
}.items():
    op(f"{_name}(X) -> Out", pir=f"{_name}(x)")(_of_floats(_function))
op("i0(x) -> out", pir="i0(x)")(_of_floats(F.i0))
for _name in ("i0e", "i1", "i1e"):
    op(f"{_name}(x) -> out", pir=f"{_name}(x)")(_of_floats(getattr(special, _name)))
op(pir="gammaln(x)")(_of_floats(jax.lax.lgamma))
op(pir="gammaincc(a, x)")(lambda a, x: special.gammaincc(a, x))
bind(F.logit, "logit", defaults={"eps": 1e-6})
bind(F.heaviside, "elementwise_heaviside(X, Y) -> Out", "heaviside(x, y)", only={"axis": [-1]})
op(pir="copysign(x, y)")(F.copysign)
op(pir="trunc_divide(x, y)")(F.trunc_divide)
bind(F.equal_all, "equal_all(X, Y) -> Out", "equal_all(x, y)")
# Unlike their second versions, these three tell of the whole tensor.
op("isfinite(X) -> Out")(lambda x: jnp.isfinite(x).all())
op("isinf(X) -> Out")(lambda x: jnp.isinf(x).any())
op("isnan(X) -> Out")(lambda x: jnp.isnan(x).any())


@op("polygamma(x) -> out", pir="polygamma(x)")
def polygamma(x: Tensor, *, n: int) -> Tensor:
    return special.polygamma(n, F.floating(x))


@op("nextafter(x, y) -> out", pir="nextafter(x, y)")
def nextafter(x: Tensor, y: Tensor) -> Tensor:
    return jnp.nextafter(*jax.lax.stop_gradient((x, y)))


@op(pir="bitwise_left_shift(x, y)", ignore="is_arithmetic")
def left_shift(x: Tensor, y: Tensor) -> Tensor:
    return jnp.left_shift(x, y)


@op(pir="bitwise_right_shift(x, y)")
def right_shift(x: Tensor, y: Tensor, *, is_arithmetic: bool = True) -> Tensor:
    if is_arithmetic:
        return jnp.right_shift(x, y)
    return jax.lax.shift_right_logical(*jnp.broadcast_arrays(x, y))


@op(
    "isclose|allclose(Input, Other, rtol=Rtol, atol=Atol) -> Out",
    pir="isclose|allclose(x, y, rtol, atol)",
    traced="rtol atol",
)
def isclose(
    x: Tensor,
    y: Tensor,
    *,
    ctx: OpContext,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    rtol, atol = (float(t) if isinstance(t, str) else t for t in (rtol, atol))  # as 2.x has them
    close = jnp.isclose(x, y, rtol, atol, equal_nan)
    return close.all() if ctx.type == "allclose" else close
