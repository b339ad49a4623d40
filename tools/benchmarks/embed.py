"""`embed` against our `predict`, on the same crops with a seeded Swin-T, as whole processes."""

import random
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from tools.benchmarks.harness import ProcessError, Row, build_row, make_cold_cache_environment, run_module
from tools.peers.workload import Workload


def benchmark_embed(workload: Workload) -> Row:
    """`workload.batch` is the image count. Both commands start with a cold compilation cache."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        run_module("tools.benchmarks.commands", workload.to_json(), directory)
        images, shards, output = directory / "images", directory / "shards", directory / "embeddings.parquet"
        lines = (f"images/{path.name},{('alert', 'drowsy')[row % 2]}\n" for row, path in enumerate(images.iterdir()))
        (directory / "manifest.csv").write_text("path,label\n" + "".join(lines))
        source = f"--source={directory / 'manifest.csv'}", "--cropped=face", "--test-share=1"
        run_module("swin_flax.prepare", "--dataset=manifest", *source, f"--output={shards}")
        embed, predict = (
            run_module(*command, f"--model={directory / 'model'}", env=make_cold_cache_environment(directory))
            for command in (
                ("swin_flax.embed", f"--data={shards}", f"--output={output}"),
                ("swin_flax.predict", "--cropped", str(images)),
            )
        )
        if (row_count := pq.read_metadata(output).num_rows) != workload.batch:
            raise ProcessError(f"embed wrote {row_count} rows for {workload.batch} images")
    return build_row(
        "embed",
        [embed.seconds],
        [predict.seconds],
        "s",
        case=f"{workload.size[0]}x{workload.size[1]}, {workload.batch} images; the peer is our predict",
        ours_peak_mb=embed.peak_mb,
        peer_peak_mb=predict.peak_mb,
    )


def _benchmark_small_and_large() -> list[Row]:
    image_count = random.randint(500, 1000)
    return [benchmark_embed(Workload(False, (64, 64), count)) for count in (image_count, 8 * image_count)]


ROWS = {"embed": _benchmark_small_and_large}
