"""Training augmentation: the random parameters, and their application on the host with OpenCV.

`device_augmentation` applies the same parameters inside the training step. The order in which they are sampled is
part of a run's reproducibility: changing it changes the batches of every resumed run.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from input_pipeline.camera_augmentation import apply_camera_augmentation
from swin_flax.core.errors import UserError
from swin_flax.core.registry import Decorated, Registration, Registry

Pixels = UInt8[np.ndarray, "height width channels"]


@dataclasses.dataclass(frozen=True)
class AugmentationStrength:
    degrees: float
    scale: float
    shift: float  # A fraction of the image's side.
    jitter: float  # The range of the brightness and contrast factors around 1.
    degradation_probability: float = 0.0  # Of each of blur, downsampling, noise and erasing.
    anisotropy: float = 0.0  # The maximum shrinkage of one axis, as when the eyelids narrow or the head turns.
    camera_probability: float = 0.0  # Of `apply_camera_augmentation`, which suits crops of one eye.
    normalize_contrast: bool = False  # An infrared crop spans few gray levels, which noise or erasing would dominate.


AUGMENTATION_STRENGTHS = {
    "light": AugmentationStrength(degrees=10, scale=0.1, shift=0.1, jitter=0.2),
    "heavy": AugmentationStrength(degrees=20, scale=0.2, shift=0.2, jitter=0.4, degradation_probability=0.25),
    "infrared": AugmentationStrength(
        degrees=15, scale=0.15, shift=0.08, jitter=0.3, degradation_probability=0.25, normalize_contrast=True
    ),
    "cameras": AugmentationStrength(
        degrees=20, scale=0.35, shift=0.14, jitter=0.1, anisotropy=0.35, camera_probability=0.85
    ),
}
Augmentation = AugmentationStrength | Callable[[Pixels, np.random.Generator], Pixels]
AUGMENTATIONS: Registry[Augmentation] = Registry(
    "augmentation",
    "a function of a uint8 image (height, width, channels) and a NumPy Generator that returns a uint8 image of the "
    "same shape",
    is_valid=lambda component: callable(component) or isinstance(component, AugmentationStrength),
)


def register_augmentation(name: str) -> Callable[[Decorated], Decorated]:
    """Returns a decorator that makes an augmentation available as `data.augmentation=name`.

    It decorates a function of one stream's uint8 image (height, width, channels) and a `np.random.Generator`, which
    returns an image of the same shape and dtype. For exact resuming, it must draw only from that generator.
    """
    return AUGMENTATIONS.register(name)


@register_augmentation("none")
def keep_image(image: Pixels, _rng: np.random.Generator) -> Pixels:
    return image


for _name, _strength in AUGMENTATION_STRENGTHS.items():
    register_augmentation(_name)(_strength)


def apply_augmentation_function(function: Registration[Any], image: Pixels, rng: np.random.Generator) -> Pixels:
    """Calls a registered function, and validates its result."""
    with function.translate_errors():
        result = np.asarray(function.component(image, rng))
        if result.ndim == 2:  # OpenCV drops the axis of a single channel.
            result = result[..., None]
        if (result.dtype, result.shape) != (image.dtype, image.shape):
            raise UserError(f"it returned {result.dtype} of shape {result.shape} for an image of shape {image.shape}")
    return result


@dataclasses.dataclass
class AugmentationParams:
    """The random parameters of one image. A degradation that is not applied is None."""

    matrix: Float[np.ndarray, "2 3"]  # From source (x, y) to output (x, y).
    brightness: float
    contrast: float
    blur_sigma: float | None = None
    downsampled_size: tuple[int, int] | None = None  # Height and width.
    noise: Float[np.ndarray, "height width channels"] | None = None  # Of unit variance.
    noise_std: float | None = None
    erased_box: tuple[int, int, int, int] | None = None  # Top, left, bottom and right.
    erased_value: int = 0


def sample_augmentation_params(
    shape: tuple[int, ...], strength: AugmentationStrength, flip: bool, rng: np.random.Generator
) -> AugmentationParams:
    """Samples the parameters for an image of `shape`. `flip` is an argument because an example's streams share it."""
    height, width = size = shape[:2]
    matrix = _sample_affine_matrix(height, width, strength, flip, rng)
    params = AugmentationParams(matrix, *rng.uniform(1 - strength.jitter, 1 + strength.jitter, 2).tolist())
    if probability := strength.degradation_probability:
        if rng.random() < probability:
            params.blur_sigma = max(0.3, rng.uniform(0.005, 0.025) * min(size))
        if rng.random() < probability:
            factor = rng.uniform(0.25, 0.75)
            params.downsampled_size = max(1, round(height * factor)), max(1, round(width * factor))
        if rng.random() < probability:
            params.noise, params.noise_std = rng.standard_normal(shape, dtype=np.float32), rng.uniform(1, 8)
        if rng.random() < probability:
            box_size = np.maximum(1, size * rng.uniform(0.1, 0.35, 2)).astype(int)
            corner = rng.integers(0, size - box_size + 1)
            params.erased_box, params.erased_value = (*corner, *(corner + box_size)), int(rng.integers(256))
    return params


def _sample_affine_matrix(
    height: int, width: int, strength: AugmentationStrength, flip: bool, rng: np.random.Generator
) -> Float[np.ndarray, "2 3"]:
    rotation, scale, shift_x, shift_y = rng.uniform(-1, 1, 4).tolist()
    center = ((width - 1) / 2, (height - 1) / 2)
    matrix = cv2.getRotationMatrix2D(center, rotation * strength.degrees, 1 + scale * strength.scale)
    if strength.anisotropy:
        shrinkage = rng.uniform(-1, 1) * strength.anisotropy
        axis, factor = int(shrinkage > 0), 1 - abs(shrinkage)
        matrix[:, :2] *= np.roll([factor**0.5, factor**-0.5], axis)  # Preserves the area.
        matrix[:, 2] = center - matrix[:, :2] @ center
    matrix[:, 2] += (shift_x * strength.shift * width, shift_y * strength.shift * height)
    if flip:
        matrix[0] *= -1
        matrix[0, 2] += width - 1
    return matrix


def compute_contrast_normalization(mean: Any, std: Any) -> tuple[Any, Any]:
    """Returns the gain and bias that give an image a mean of 120 and a standard deviation of about 32."""
    gain = 32 / (std + 1)
    return gain, 120 - gain * mean


def compute_color_jitter(mean: Any, brightness: Any, contrast: Any) -> tuple[Any, Any]:
    """Returns the gain and bias that scale an image's contrast around `mean`, and then its brightness."""
    return brightness * contrast, brightness * (1 - contrast) * mean


def augment_image(image: Pixels, strength: AugmentationStrength, flip: bool, rng: np.random.Generator) -> Pixels:
    """Returns a randomly augmented copy of `image`."""
    height, width, channels = shape = image.shape
    params = sample_augmentation_params(shape, strength, flip, rng)
    if strength.normalize_contrast:
        image = _scale_pixels(image, *compute_contrast_normalization(float(image.mean()), float(image.std())))
    # A reflected border could show a second eyelid.
    image = cv2.warpAffine(image, params.matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
    mean = sum(cv2.mean(image)) / channels
    image = _scale_pixels(image, *compute_color_jitter(mean, params.brightness, params.contrast))
    if params.blur_sigma:
        image = cv2.GaussianBlur(image, (0, 0), params.blur_sigma)
    if params.downsampled_size:
        downsampled = cv2.resize(image, params.downsampled_size[::-1], interpolation=cv2.INTER_AREA)
        image = cv2.resize(downsampled, (width, height))
    if params.noise is not None:
        image = np.clip(np.rint(image + params.noise.reshape(image.shape) * params.noise_std), 0, 255).astype(np.uint8)
    if params.erased_box:
        top, left, bottom, right = params.erased_box
        image[top:bottom, left:right] = params.erased_value
    if strength.camera_probability and rng.random() < strength.camera_probability:
        image = apply_camera_augmentation(image, rng)
    return image.reshape(shape)  # OpenCV drops the axis of a single channel.


def _scale_pixels(image: Pixels, gain: float, bias: float) -> Pixels:
    return cv2.addWeighted(image, gain, image, 0, bias)


def sample_device_params(
    shape: tuple[int, ...], strength: AugmentationStrength, flip: bool, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Samples as `augment_image` does, and packs the parameters for `apply_device_augmentation`.

    Only the stages that `strength` uses have a key, so the others are not compiled. The noise is sent as a seed,
    because the samples would outweigh the image.
    """
    params = sample_augmentation_params(shape, strength, flip, rng)
    stages: dict[str, Any] = {"warp": cv2.invertAffineTransform(params.matrix)}
    stages["jitter"] = (params.brightness, params.contrast)
    if strength.normalize_contrast:
        stages["normalize_contrast"] = ()
    if strength.degradation_probability:
        seed = 0 if params.noise is None else params.noise.view(np.uint32).flat[0] % 2**24  # Exact in float32.
        stages["filter"] = (params.blur_sigma or 0, *(params.downsampled_size or shape[:2]))
        stages["noise"] = (params.noise_std or 0, seed)
        stages["erase"] = (*(params.erased_box or (0, 0, 0, 0)), params.erased_value)
    return {stage: np.array(values, np.float32) for stage, values in stages.items()}
