"""Miniature images, videos and archives."""

import io
import zipfile

import av
import numpy as np
import PIL.Image

from input_pipeline.shards import decode_crop


def make_noise_image(seed, shape=(16, 16, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def darken_image(image, gain, noise_sigma, rng):
    """Scales the brightness, and adds Gaussian sensor noise."""
    noise = noise_sigma * rng.standard_normal((*image.shape[:2], 1), np.float32)
    return (np.float32(gain) * image + noise).clip(0, 255).astype(np.uint8)


def encode_image(pixels, image_format="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, PIL.Image.Image) else PIL.Image.fromarray(pixels)).save(file, image_format, **options)
    return file.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(root, names):
    """Each image has different pixels."""
    for seed, name in enumerate(names):
        write_file(
            root / name, encode_image(make_noise_image(seed), "JPEG" if name.lower().endswith(".jpg") else "PNG")
        )
    return root


def write_video(path, *tracks, rate=30, codec="mpeg4", rotation=0, timestamps=None, options=None, configure=None):
    """Each track is a list of RGB frames. `options` go to the muxer, and `configure` is called with each stream."""
    path.parent.mkdir(parents=True, exist_ok=True)
    container_format = "mp4" if path.suffix.lower() == ".m4v" else None
    with av.open(str(path), "w", container_format, options=options) as container:
        streams = [container.add_stream(codec, rate) for _ in tracks]
        for stream, frames in zip(streams, tracks, strict=True):
            stream.height, stream.width = frames[0].shape[:2]
            stream.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
            stream.codec_context.qmin = stream.codec_context.qmax = 2
            if rotation:
                stream.set_display_rotation(rotation)
            if configure:
                configure(stream)
        for index, images in enumerate(zip(*tracks, strict=True)):
            for stream, pixels in zip(streams, images, strict=True):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
                frame.pts = timestamps[index] if timestamps else index
                container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode())
    return path


def make_indexed_frames(count):
    """Returns frames that encode their index, as eight black or white bars."""
    bits = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1)
    return list(np.broadcast_to((255 * bits).repeat(8, axis=1)[:, None, :, None], (count, 16, 64, 3)))


def decode_frame_index(record):
    (crop,) = record.crops.values()
    return int(np.packbits(decode_crop(crop)[8, 4::8, 0] > 127)[0])


def zip_directory(directory, archive, prefix=""):
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for path in sorted(directory.rglob("*")):
            file.write(path, prefix + path.relative_to(directory).as_posix())
    return archive


def read_all_records(shards):
    return [record for split in shards.summary["splits"] for record in shards.records(split)]
