"""Heat maps drawn over crops and frames."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import cv2
import numpy as np
from jaxtyping import Float

from input_pipeline.crops import CropSettings, compute_crop_geometry
from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image

if TYPE_CHECKING:
    from swin_flax.inference.heat_maps import HeatMap

THUMBNAIL_WIDTH = 128
PANEL_HEIGHT = 448
_CAPTION_HEIGHT = 32
_GAP = 8


def encode_image(image: Image, suffix: str) -> bytes:
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def format_caption(crop_type: str, heat_map: "HeatMap") -> str:
    """Includes the grid size, which the interpolated heat map hides."""
    return "{}, {}x{} map".format(crop_type, *heat_map.evidence.shape)


def draw_heat_map_panel(heat_map: "HeatMap", width: int = THUMBNAIL_WIDTH) -> Image:
    rows, columns, _ = heat_map.pixels.shape
    size = width, max(1, round(width * rows / columns))
    crop = cv2.resize(np.broadcast_to(heat_map.pixels, (rows, columns, 3)).copy(), size)
    return np.concatenate([crop, _blend_heat_map(crop, heat_map.over_crop(*size))])


def draw_frame_overlay(frame: Image, face: Face, maps: Mapping[str, "HeatMap"], settings: CropSettings) -> Image:
    """Warps each heat map to its crop's position in the resized frame. All streams share one color scale."""
    scale = PANEL_HEIGHT / frame.shape[0]
    size = max(1, round(frame.shape[1] * scale)), PANEL_HEIGHT
    heat, outlines = np.zeros(size[::-1], np.float32), []
    for crop_type, heat_map in maps.items():
        to_frame, (columns, rows) = compute_crop_geometry(
            face.transform(scale, ((scale - 1) / 2,) * 2), crop_type, settings
        )
        heat = np.maximum(heat, cv2.warpAffine(heat_map.over_crop(columns, rows), to_frame, size))
        corners = np.array([[0, 0, 1], [columns - 1, 0, 1], [columns - 1, rows - 1, 1], [0, rows - 1, 1]])
        outlines.append((corners @ to_frame.T).round().astype(np.int32))
    resized = cv2.resize(frame, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    return cv2.polylines(_blend_heat_map(resized, heat), outlines, True, (255, 255, 255), 1, cv2.LINE_AA)


def draw_figure(frame: Image | None, maps: Mapping[str, "HeatMap"], title: str) -> Image:
    """Lays out the frame, if there is one, and then each crop above its heat map."""
    panels = {} if frame is None else {"frame": frame}
    for crop_type, heat_map in maps.items():
        rows, columns, _ = heat_map.pixels.shape
        panels[format_caption(crop_type, heat_map)] = draw_heat_map_panel(
            heat_map, round(PANEL_HEIGHT / 2 * min(columns / rows, 1.5))
        )
    (title_width, _), _ = cv2.getTextSize(title, cv2.FONT_HERSHEY_SIMPLEX, 0.55, 1)
    width = max(sum(panel.shape[1] + _GAP for panel in panels.values()), title_width + _GAP) + _GAP
    canvas = np.full((max(map(len, panels.values())) + 2 * _CAPTION_HEIGHT + _GAP, width, 3), 255, np.uint8)
    _draw_text(canvas, title, _GAP, 0)
    left, top = _GAP, 2 * _CAPTION_HEIGHT
    for name, panel in panels.items():
        _draw_text(canvas, name, left, _CAPTION_HEIGHT)
        canvas[top : top + panel.shape[0], left : left + panel.shape[1]] = panel
        left += panel.shape[1] + _GAP
    return canvas


def _draw_text(canvas: Image, text: str, left: int, top: int) -> None:
    cv2.putText(canvas, text, (left, top + 23), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (30, 30, 30), 1, cv2.LINE_AA)


def _blend_heat_map(image: Image, evidence: Float[np.ndarray, "height width"]) -> Image:
    """Colors positive evidence relative to its maximum, and leaves other pixels unchanged."""
    heat = evidence.clip(0) / max(float(evidence.max()), 1e-12)
    colors = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    opacity = 0.6 * np.sqrt(heat)[..., None]
    return (image * (1 - opacity) + colors * opacity).astype(np.uint8)
