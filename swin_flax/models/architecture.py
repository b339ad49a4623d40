"""The plain description of a classifier. It imports no JAX, so exported models can carry it too."""

import dataclasses
from typing import Literal

from swin_flax.core.conditions import GENDER, Condition
from swin_flax.core.labels import FEATURE_STREAM, SINGLE_EYES

BUILT_IN_FUSIONS = ("sum", "concat", "attention")
Head = Literal["linear", "mlp"]
Conditioning = Literal["none", "film", "concat"]
# The backbone's ImageNet statistics, each crop's own mean and standard deviation, or pixels / 255.
Normalization = Literal["pretrained", "per_crop", "unit"]

SHARED_ENCODER = "shared"


@dataclasses.dataclass(frozen=True)
class SequenceSpec:
    """The input and the size of a temporal model."""

    features: tuple[str, ...]
    window: int  # Rows.
    dim: int
    depth: int


@dataclasses.dataclass(frozen=True)
class Architecture:
    backbone: str  # With `sequence`, the name of a temporal model.
    streams: dict[str, tuple[int, int]]  # Crop type -> (height, width).
    num_classes: int = 2
    fusion: str = "sum"
    head: Head = "linear"
    hidden: tuple[int, ...] = (256,)
    head_activation: Literal["gelu", "relu"] = "gelu"
    dropout: float = 0.0
    drop_path: float = 0.0
    conditioning: Conditioning = "none"
    shared_encoder: bool = False
    grey: bool = False
    normalisation: Normalization = "pretrained"
    eye_zoom: tuple[float, float] = (1.0, 1.0)  # Vertical and horizontal, for the streams of one eye.
    condition: Condition = dataclasses.field(default_factory=Condition)  # What `conditioning` reads.
    sequence: SequenceSpec | None = None  # If set, the only stream is a window of feature rows.

    def __post_init__(self) -> None:
        if self.sequence:
            object.__setattr__(self, "streams", {FEATURE_STREAM: (self.sequence.window, len(self.sequence.features))})
        # JSON gives lists, and JAX orders dictionaries by key; one form keeps equal models equal.
        object.__setattr__(self, "streams", {name: tuple(self.streams[name]) for name in sorted(self.streams)})
        object.__setattr__(self, "hidden", tuple(self.hidden))
        object.__setattr__(self, "eye_zoom", tuple(self.eye_zoom))

    def get_zoom(self, stream: str) -> tuple[float, float]:
        return self.eye_zoom if stream in ("eye", *SINGLE_EYES) else (1.0, 1.0)

    def get_input_shape(self, stream: str) -> tuple[int, ...]:
        """Returns the shape of one example: (height, width, channels), or (window, features)."""
        return self.streams[stream] if self.sequence else (*self.streams[stream], self.channels)

    @property
    def input_dtype(self) -> str:
        return "float32" if self.sequence else "uint8"

    @property
    def encoder_sizes(self) -> dict[str, tuple[int, int]]:
        return {SHARED_ENCODER: next(iter(self.streams.values()))} if self.shared_encoder else self.streams

    @property
    def condition_input(self) -> str:
        """The name of an ONNX export's integer input."""
        return GENDER if self.condition.attribute == GENDER else "condition"

    @property
    def channels(self) -> int:
        return 1 if self.grey else 3
