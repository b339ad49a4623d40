"""Compiles the full-size training step for eight H100s, without a GPU."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import triton

MAX_SHARED_MEMORY_BYTES = 227 * 1024
MAX_SPILL_BYTES = 256
# The limits of the device, as XLA's GpuTargetConfigProto.
H100 = f"""platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{
    cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32
    threads_per_block_limit: 1024 threads_per_core_limit: 2048
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_core: 233472
    shared_memory_per_block_optin: {MAX_SHARED_MEMORY_BYTES}
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
    device_memory_size: {80 * 2**30} memory_bandwidth: 3350000000000 l2_cache_size: {50 * 2**20}
    driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.10.0"
}}"""


def test_training_step_compiles_for_sm90(tmp_path):
    environment = {"TRITON_INTERPRET": "0", "JAX_PLATFORMS": "cpu"}
    environment |= {"JAX_TRITON_DUMP_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=os.environ | environment, check=True)
    ptx_files = list(tmp_path.glob("*/*.ptx"))
    operations = {re.sub("_(forward|backward)_kernel", "", file.stem) for file in ptx_files}
    assert operations == {"_attention", "_layer_norm", "_mlp"}
    for file in ptx_files:
        command = [triton.knobs.nvidia.ptxas.path, "-v", "-arch=sm_90a", file, "-o", file.with_suffix(".cubin")]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= MAX_SPILL_BYTES, file.stem
        shared_bytes = re.search(r"shared_mem_bytes: (\d+)", file.with_suffix(".compile_info").read_text())[1]
        assert int(shared_bytes) <= MAX_SHARED_MEMORY_BYTES, file.stem
        assert ("wgmma" in Path(file).read_text()) == ("layer_norm" not in file.stem), file.stem


if __name__ == "__main__":
    import jax_triton
    from jax.experimental import topologies

    from swin_flax.config.experiments import load_experiment
    from swin_flax.ops.gpu import verification
    from swin_flax.training.dry_run import build_abstract_steps, count_collective_bytes, trace_step
    from swin_flax.training.sharding import ShardingStrategy

    jax_triton.triton_call = functools.partial(jax_triton.triton_call, compute_capability=90)
    verification.verify_kernels = lambda dtype: None  # It needs the device.
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x8").devices
    config = load_experiment("swt_dd_3s").build_config({"compute.kernels": "triton", "data.batch_size": 256})
    steps = build_abstract_steps(config, ShardingStrategy("fsdp", devices), device=devices[0])
    compiled = trace_step(steps).lower().compile()
    launches = [line for line in compiled.as_text().splitlines() if "triton_kernel_call" in line]
    # A block has 4 launches forward and 4 backward. Each covers 3 streams and one device's 32 examples.
    assert len(launches) >= 12 * 8
    assert any("bf16[3,32,3136,288]" in line for line in launches)
    # Each weight is gathered once and each gradient reduced once. More means that activations are moved.
    moved, weight_bytes = count_collective_bytes(compiled.as_text()), 4 * steps.network.count_parameters()[0]
    print(moved, weight_bytes, compiled.memory_analysis().temp_size_in_bytes)
    assert weight_bytes / 2 < sum(moved.values()) < 2.1 * weight_bytes
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 2**30
