"""Runs kernels in Triton's interpreter, as host callbacks. `TRITON_INTERPRET=1` selects it, to debug without a GPU."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from triton.runtime.interpreter import GridExecutor

# The interpreter patches `triton.language` while it runs, and each simulated device calls it from its own thread.
_LOCK = threading.Lock()


@dataclasses.dataclass
class _HostBuffer:
    """The part of the interface of `torch.Tensor` that the interpreter uses."""

    array: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def data_ptr(self) -> int:
        return self.array.ctypes.data


class _HostExecutor(GridExecutor):
    """The buffers are on the host, so the copies to it and back, which need PyTorch, are omitted."""

    def _init_args_hst(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    def _restore_args_dev(self, *_: Any) -> None:
        pass


def interpret_kernel(
    kernel: Any, inputs: Sequence[Any], out_type: Any, grid: tuple[int, ...], options: Mapping[str, Any]
) -> Any:
    """As `launch_kernel`. Outputs start as NaN, which exposes any element that the kernel does not write."""
    out_type = jax.tree.map(lambda output: jax.ShapeDtypeStruct(output.shape, output.dtype), out_type)
    scalars = {index: value for index, value in enumerate(inputs) if isinstance(value, int | float)}

    def run_kernel(*arrays: Any) -> Any:
        outputs = jax.tree.map(lambda output: np.full(output.shape, np.nan, output.dtype), out_type)
        buffers = [scalars.get(index, _HostBuffer(np.array(array, order="C"))) for index, array in enumerate(arrays)]
        with _LOCK, np.errstate(over="ignore"):
            executor = _HostExecutor(kernel.rewrite(), kernel.arg_names, grid)
            executor(*buffers, *map(_HostBuffer, jax.tree.leaves(outputs)), **options)
        return outputs

    return jax.pure_callback(run_kernel, out_type, *inputs)
