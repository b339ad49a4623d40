"""Draws a `FrameResult` on its frame, for the window and the annotated video."""

import math

import cv2
import numpy as np

from input_pipeline.crops import compute_crop_geometry
from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image
from swin_flax.core.errors import UserError
from swin_flax.inference.drawing import draw_heat_map_panel
from swin_flax.realtime.perception.face_analyzer import EyeClassifier
from swin_flax.realtime.policy.filters import classify_probability
from swin_flax.realtime.records import EYE_TYPES, FrameResult
from swin_flax.realtime.settings import MonitorSettings

STATE_COLORS = {"closed": (213, 94, 0), "unknown": (150, 150, 150), "open": (0, 158, 115)}
ALARM_COLOR = (200, 0, 30)
ALERT_COLORS = ((170, 120, 0), (190, 70, 0), (130, 0, 90))  # Levels 1 to 3. White text is legible on each.
_POSE_COLOR, _AWAY_COLOR, _NEUTRAL_COLOR = (86, 180, 233), (240, 228, 66), (255, 255, 255)
_MIN_WIDTH, _MAX_SIDE = 480, 1280  # The banner's text fits the first, and the second encodes quickly.
_BANNER_HEIGHT = 86
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_CAM_PANEL_WIDTH = 80


def draw_overlay(result: FrameResult, settings: MonitorSettings) -> Image:
    """Returns the annotated frame below a text banner. Both dimensions are even, as H.264 requires."""
    frame = np.zeros((360, _MIN_WIDTH, 3), np.uint8) if result.image is None else result.image
    height, width = frame.shape[:2]
    scale = max(min(1, _MAX_SIDE / max(height, width)), _MIN_WIDTH / width)
    image = cv2.resize(frame, (2 * round(width * scale / 2), 2 * max(1, round(height * scale / 2))))
    if result.face:
        face = result.face.transform(scale)
        left, top, right, bottom = face.box.round().astype(int).tolist()
        cv2.rectangle(image, (left, top), (right, bottom), STATE_COLORS[result.state], 2)
        eyes = (None, None) if "source_frozen" in result.conditions else result.eyes
        for eye_type, probability in zip(EYE_TYPES, eyes, strict=True):
            to_frame, (columns, rows) = compute_crop_geometry(face, eye_type)
            corners = np.array([[0, 0, 1], [columns, 0, 1], [columns, rows, 1], [0, rows, 1]]) @ to_frame.T
            color = STATE_COLORS[classify_probability(probability, settings)]
            cv2.polylines(image, [corners.round().astype(np.int32)], True, color, 2, cv2.LINE_AA)
        if "source_frozen" not in result.conditions:
            _draw_pose(image, face, result)
    background = ALERT_COLORS[result.alert_level - 1] if result.alert_cause else (30, 30, 30)
    background = ALARM_COLOR if result.alarm else background
    canvas = cv2.copyMakeBorder(image, _BANNER_HEIGHT, 0, 0, 0, cv2.BORDER_CONSTANT, value=background)
    warnings = f"Warning: {', '.join(result.conditions)}" if result.conditions else ""
    lines = (
        (_format_status(result), 23, 0.7),
        (_format_metrics(result, settings), 43, 0.45),
        (_format_signals(result), 61, 0.45),
        (warnings, 79, 0.45),
    )
    for text, baseline, font_scale in lines:
        (text_width, _), _ = cv2.getTextSize(text, _FONT, font_scale, 1)
        fitted_scale = font_scale * min(1, (canvas.shape[1] - 16) / max(text_width, 1))
        cv2.putText(canvas, text, (8, baseline), _FONT, fitted_scale, (255, 255, 255), 1, cv2.LINE_AA)
    return canvas


def _draw_pose(image: Image, face: Face, result: FrameResult) -> None:
    """Draws an arrow from the nose along the head's direction, and a ring where its tip is in the neutral pose."""
    if result.yaw is None or result.pitch is None:
        return

    def project_direction(yaw: float, pitch: float) -> list[int]:
        yaw, pitch = math.radians(yaw), math.radians(pitch)
        offset = -0.8 * face.width * np.array([math.sin(yaw) * math.cos(pitch), math.sin(pitch)])
        return (face.landmarks[2] + offset).round().astype(int).tolist()

    if result.neutral_yaw is not None and result.neutral_pitch is not None:
        center = project_direction(result.neutral_yaw, result.neutral_pitch)
        cv2.circle(image, center, 7, _NEUTRAL_COLOR, 2, cv2.LINE_AA)
    color = _AWAY_COLOR if result.is_looking_away else _POSE_COLOR
    cv2.arrowedLine(image, project_direction(0, 0), project_direction(result.yaw, result.pitch), color, 2, cv2.LINE_AA)


def _format_signals(result: FrameResult) -> str:
    if result.yaw is None or "source_frozen" in result.conditions:
        return ""
    angles = f"yaw {result.yaw:+.0f}   pitch {result.pitch:+.0f}   roll {result.roll:+.0f} deg"
    return f"{angles}   mouth {result.mouth_opening:.2f}"


def _format_status(result: FrameResult) -> str:
    status = "no picture" if result.image is None else "no face" if not result.face else f"eyes {result.state}"
    status = "frozen picture" if "source_frozen" in result.conditions else status
    closure = f", {result.closure} {result.closure_seconds:.1f} s" if result.closure not in (None, "blink") else ""
    prefix = f"{'ALARM' if result.alarm else 'ALERT'} {result.alert_level}: " if result.alert_cause else ""
    return f"{prefix}{status}{closure}{', looking away' if result.is_looking_away else ''}"


def _format_metrics(result: FrameResult, settings: MonitorSettings) -> str:
    fractions = {"PERCLOS" if result.is_perclos_ready else "PERCLOS (warm-up)": result.perclos, **result.others}
    texts = [f"{name} {'-' if value is None else format(value, '.0%')}" for name, value in fractions.items()]
    if settings.rule == "paper":
        texts.append(f"net closed frames {result.score} (alarm at {settings.score_limit})")
    return "   ".join([f"{result.time:.1f} s", *texts])


class CamOverlay:
    """Draws the eye model's class activation maps in the lower left corner. Creating one imports JAX."""

    def __init__(self, classifier: EyeClassifier) -> None:
        from swin_flax.inference.heat_maps import Explainer
        from swin_flax.inference.jax_model import JaxModel

        if not isinstance(classifier.model, JaxModel):
            raise UserError("--cam needs gradients, which an exported model lacks. Give its workdir or bundle.")
        self._classifier, self._explainer = classifier, Explainer(classifier.model)
        self._explainer.explain(classifier.warmup_example)

    def draw_maps(self, canvas: Image, result: FrameResult) -> None:
        if result.image is None or result.face is None:
            return
        maps = self._explainer.explain(self._classifier.crop_example(result.image, result.face)).maps
        # The person's right eye is on the image's left.
        for column, crop_type in enumerate(sorted(maps, reverse=True)):
            panel = draw_heat_map_panel(maps[crop_type], _CAM_PANEL_WIDTH)
            region = canvas[-len(panel) :, column * _CAM_PANEL_WIDTH : (column + 1) * _CAM_PANEL_WIDTH]
            np.copyto(region, panel[: region.shape[0], : region.shape[1]])
