"""Normalisation layers. Scales start at 1 and biases at 0; `weight_attr=False` leaves one out."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfluid import functional as F
from jaxfluid.errors import ArgumentError
from jaxfluid.functional import activation, per_axis
from jaxfluid.nn._layer import Attr, Layer
from jaxfluid.nn.initializer import Constant

T = TypeVar("T")

_ONES = Constant(1.0)


class _Norm(Layer):
    # The numbers of axes that the input may have; none listed means any.
    ndims: ClassVar[tuple[int, ...]] = ()
    aliases = {"param_attr": "weight_attr"}

    _: KW_ONLY
    weight_attr: Attr = None
    bias_attr: Attr = None

    def _checked(self, x: ArrayLike) -> ArrayLike:
        if self.ndims and jnp.ndim(x) not in self.ndims:
            raise ArgumentError(
                f"{type(self).__name__} takes an input with {' or '.join(map(str, self.ndims))} "
                f"axes, not one of shape {jnp.shape(x)}. Use the layer made for that many."
            )
        return x


class _BatchNorm(_Norm):
    aliases = {"num_channels": "num_features", "data_layout": "data_format"}

    num_features: int
    _: KW_ONLY
    data_format: str | None = None

    def setup(self) -> None:
        shape = per_axis(self.num_features, 1, "num_features")
        self.weight = self.create_optional("weight", shape, self.weight_attr, _ONES)
        self.bias = self.create_optional("bias", shape, self.bias_attr)
        self.mean = self.create_buffer("_mean", lambda: jnp.zeros(shape, jnp.float32))
        self.variance = self.create_buffer("_variance", lambda: jnp.ones(shape, jnp.float32))

    def _normalise(
        self, x: ArrayLike, momentum: float, epsilon: float, use_global_stats: bool | None
    ) -> jax.Array:
        y, mean, variance = F.batch_norm(
            self._checked(x),
            self.mean.value,
            self.variance.value,
            self.weight,
            self.bias,
            self.training,
            momentum,
            epsilon,
            self.data_format,
            use_global_stats,
        )
        if self.training and not use_global_stats:
            self.mean.value, self.variance.value = mean, variance
        return y


class BatchNorm(_BatchNorm):
    """Fluid's batch norm of `[N, C, ...]`, then `act`; see `F.batch_norm`.

    Train mode updates the buffers `_mean` and `_variance`, which eval mode uses. `is_test` and
    `use_global_stats` freeze them; `trainable_statistics` uses the batch's in eval mode too.
    """

    _ignored = ("moving_mean_name", "moving_variance_name", "do_model_average_for_mean_and_var")

    act: str | None = None
    is_test: bool = False
    momentum: float = 0.9
    epsilon: float = 1e-5
    _: KW_ONLY
    use_global_stats: bool = False
    trainable_statistics: bool = False
    in_place: bool = False  # XLA decides which memory is reused

    def __call__(self, x: ArrayLike) -> jax.Array:
        running = self.use_global_stats or (
            not self.trainable_statistics and (self.is_test or not self.training)
        )
        return activation(self.act)(self._normalise(x, self.momentum, self.epsilon, running))


class _BatchNormND(_BatchNorm):
    momentum: float = 0.9
    epsilon: float = 1e-5
    _: KW_ONLY
    use_global_stats: bool | None = None

    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._normalise(x, self.momentum, self.epsilon, self.use_global_stats)


class BatchNorm1D(_BatchNormND):
    """Batch norm of `[N, C]` or `[N, C, L]`; see `F.batch_norm`."""

    ndims = (2, 3)


class BatchNorm2D(_BatchNormND):
    """Batch norm of `[N, C, H, W]`, with buffers `_mean` and `_variance`; see `F.batch_norm`.

    Example:
        >>> norm = nn.BatchNorm2D(1, momentum=0.5)
        >>> params, buffers = jf.init(norm, jax.random.key(0))
        >>> y, buffers = jf.apply(norm, params, buffers, jnp.full((2, 1, 2, 2), 4.0), training=True)
        >>> buffers["_mean"].tolist()
        [2.0]
    """

    ndims = (4,)


class BatchNorm3D(_BatchNormND):
    """Batch norm of `[N, C, D, H, W]`; see `F.batch_norm`."""

    ndims = (5,)


class SyncBatchNorm(_BatchNormND):
    """Batch norm of `[N, C, ...]`, with statistics of the whole batch over all devices.

    Every batch norm here has those. As in Paddle, `weight_attr=False` or `bias_attr=False` keeps
    the key, for an array that is not trained.
    """

    def setup(self) -> None:
        super().setup()
        if self.weight is None:
            self.weight = self.create_buffer("weight", lambda: jnp.ones_like(self.mean.value)).value
        if self.bias is None:
            self.bias = self.create_buffer("bias", lambda: jnp.zeros_like(self.mean.value)).value

    @classmethod
    def convert_sync_batchnorm(cls, layer: T) -> T:
        """`layer` itself, whose batch norms already see the whole batch."""
        return layer


class LayerNorm(_Norm):
    """Normalise `[..., *normalized_shape]` over those last axes, then apply `act`.

    `weight` and `bias` are flat. Fluid's `scale=False` and `shift=False` leave them out.
    """

    normalized_shape: int | Sequence[int]
    epsilon: float = 1e-5
    _: KW_ONLY
    scale: bool = True
    shift: bool = True
    act: str | None = None

    def setup(self) -> None:
        sizes = self.normalized_shape
        rank = len(sizes) if isinstance(sizes, Sequence) else 1
        shape = [math.prod(per_axis(sizes, rank, "normalized_shape"))]
        self.weight = self.create_optional("weight", shape, self.scale and self.weight_attr, _ONES)
        self.bias = self.create_optional("bias", shape, self.shift and self.bias_attr)

    def __call__(self, x: ArrayLike) -> jax.Array:
        y = F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.epsilon)
        return activation(self.act)(y)


class GroupNorm(_Norm):
    """Normalise each sample of `[N, num_channels, ...]` within groups of channels, then `act`."""

    aliases = {"groups": "num_groups", "channels": "num_channels", "data_layout": "data_format"}

    num_groups: int
    num_channels: int
    epsilon: float = 1e-5
    _: KW_ONLY
    data_format: str | None = None
    act: str | None = None

    def setup(self) -> None:
        if self.num_groups < 1 or self.num_channels % self.num_groups:
            raise ArgumentError(
                f"GroupNorm cannot split {self.num_channels} channels into {self.num_groups} "
                "groups. The groups come first; for Fluid's order, write channels= and groups=."
            )
        self.weight = self.create_optional("weight", [self.num_channels], self.weight_attr, _ONES)
        self.bias = self.create_optional("bias", [self.num_channels], self.bias_attr)

    def __call__(self, x: ArrayLike) -> jax.Array:
        y = F.group_norm(x, self.num_groups, self.epsilon, self.weight, self.bias, self.data_format)
        return activation(self.act)(y)


class InstanceNorm(_Norm):
    """Normalise each channel of each sample of `[N, C, *spatial]`, in train and eval mode alike.

    The parameters are `scale` and `bias`.
    """

    aliases = {"num_channels": "num_features"}

    num_features: int
    epsilon: float = 1e-5
    _: KW_ONLY
    momentum: float = 0.9  # Paddle takes it too, and keeps no running statistics either
    data_format: str | None = None

    def setup(self) -> None:
        self.scale = self.create_optional("scale", [self.num_features], self.weight_attr, _ONES)
        self.bias = self.create_optional("bias", [self.num_features], self.bias_attr)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return F.instance_norm(
            self._checked(x),
            weight=self.scale,
            bias=self.bias,
            eps=self.epsilon,
            data_format=self.data_format,
        )


class InstanceNorm1D(InstanceNorm):
    """`InstanceNorm` of `[N, C, L]`."""

    ndims = (3,)


class InstanceNorm2D(InstanceNorm):
    """`InstanceNorm` of `[N, C, H, W]`."""

    ndims = (4,)


class InstanceNorm3D(InstanceNorm):
    """`InstanceNorm` of `[N, C, D, H, W]`."""

    ndims = (5,)
