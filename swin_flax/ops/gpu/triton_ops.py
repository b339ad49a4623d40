"""The ops that have a Triton kernel. Other ops, and shapes that a kernel does not support, use the reference."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from swin_flax.ops.gpu import attention, layer_norm, linear, mlp
from swin_flax.ops.reference import Ops, PositionTable, Residual, Tokens, Vector
from swin_flax.ops.windows import WindowLayout


@dataclasses.dataclass(frozen=True)
class TritonOps(Ops):
    name: ClassVar[str] = "Triton"
    # The mesh over which the batch is sharded. XLA cannot partition a Triton call, so each runs under `shard_map`.
    mesh: Mesh | None = None

    def matmul(self, x: Array, kernel: Array) -> Array:
        if x.ndim != 3:
            return super().matmul(x, kernel)
        return self._map_shards(linear.matmul, x, kernel)

    def apply_mlp(self, x: Tokens, hidden_kernel: Array, hidden_bias: Vector, output_kernel: Array) -> Tokens:
        if x.shape[-1] % mlp.CHANNEL_MULTIPLE or len(hidden_bias) != 4 * x.shape[-1]:
            return super().apply_mlp(x, hidden_kernel, hidden_bias, output_kernel)
        return self._map_shards(mlp.apply_mlp, x, hidden_kernel, hidden_bias, output_kernel)

    def apply_layer_norm(self, x: Array, scale: Vector, bias: Vector, epsilon: float) -> Array:
        if x.ndim != 3:
            return super().apply_layer_norm(x, scale, bias, epsilon)
        return self._normalize_residual(Residual(x), scale, bias, epsilon, return_sum=False)[1]

    def add_and_normalize(
        self, residual: Residual, scale: Vector, bias: Vector, epsilon: float
    ) -> tuple[Tokens, Tokens]:
        return self._normalize_residual(residual, scale, bias, epsilon, return_sum=True)

    def apply_window_attention(
        self, x: Tokens, qkv_kernel: Array, qkv_bias: Vector, table: PositionTable, layout: WindowLayout
    ) -> Tokens:
        head_dim = x.shape[-1] // table.shape[-1]
        if max(layout.window_size) > attention.MAX_WINDOW_SIZE or head_dim not in attention.HEAD_DIMS:
            return super().apply_window_attention(x, qkv_kernel, qkv_bias, table, layout)
        qkv = self.matmul(x, qkv_kernel)
        return self._map_shards(lambda *arrays: attention.attend_windows(*arrays, layout), qkv, qkv_bias, table)

    def _normalize_residual(
        self, residual: Residual, scale: Vector, bias: Vector, epsilon: float, *, return_sum: bool
    ) -> tuple[Tokens, Tokens]:
        def normalize_shard(shard: Residual, branch_bias: Vector | None, scale: Vector, bias: Vector) -> Any:
            return layer_norm.add_and_normalize(shard._replace(bias=branch_bias), scale, bias, epsilon, return_sum)

        return self._map_shards(normalize_shard, residual._replace(bias=None), residual.bias, scale, bias)

    def _map_shards(self, function: Callable[..., Any], activations: Any, *parameters: Array | None) -> Any:
        """Calls `function` on each device's rows of `activations`, with the whole of each parameter."""
        if self.mesh is not None and self.mesh.size > 1:
            rows = PartitionSpec(self.mesh.axis_names)
            in_specs = rows, *(PartitionSpec() for _ in parameters)
            function = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=rows, check_vma=False)
        return function(activations, *parameters)
