"""Order statistics, running extremes, searching and histograms."""

from jaxfluid import functional as F
from jaxfluid.paddle.ops._common import Ints, Tensor, bind, selecting
from jaxfluid.paddle.ops._table import OpContext, op

_MODES = {"mode": ["avg", "min"]}

bind(F.kthvalue, "kthvalue(X) -> Out, Indices", "kthvalue(x)", selects=True)
bind(F.mode, "mode(X) -> Out, Indices", "mode(x)", selects=True)
for _name in ("cummax", "cummin"):
    bind(getattr(F, _name), f"{_name}(x) -> out, indices", f"{_name}(x)", selects=True)
bind(F.logcumsumexp, "logcumsumexp", all_axes="flatten", only={"exclusive": [False]})
bind(
    F.searchsorted,
    "searchsorted(SortedSequence, Values) -> Out",
    "searchsorted(sorted_sequence, values)",
    selects=True,
)
bind(F.histogram, "histogram(X, Weight) -> Out", "histogram(input, weight)")
op(pir="mean_all(x)")(lambda x: x.mean())
op(pir="reduce_as(x, target)")(F.reduce_as)


@selecting("nanmedian(X) -> Out, MedianIndex", pir="nanmedian|median(x)", only=_MODES)
def median(
    x: Tensor, *, ctx: OpContext, axis: Ints | None = None, keepdim: bool = True, mode: str = "avg"
) -> tuple[Tensor, Tensor]:
    return F.median_and_place(x, axis, keepdim, mode, skip_nan=ctx.type == "nanmedian")
