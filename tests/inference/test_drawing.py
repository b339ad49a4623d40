import numpy as np

from input_pipeline.crops import DEFAULT_CROP_SETTINGS
from input_pipeline.datasets.synthetic_faces import draw_face
from swin_flax.inference.drawing import PANEL_HEIGHT, draw_frame_overlay
from swin_flax.inference.heat_maps import HeatMap


def test_draw_frame_overlay_positions_heat_map_at_crop():
    frame, face = draw_face(np.random.default_rng(3), side=200)
    negative = np.full((3, 7), -1, np.float32)
    positive = negative.copy()
    positive[1, 1:2] = 1  # Over the eye on the image's left.
    baseline, highlighted = (
        draw_frame_overlay(frame, face, {"eyes": HeatMap(frame, evidence)}, DEFAULT_CROP_SETTINGS)
        for evidence in (negative, positive)
    )
    center = np.argwhere((baseline != highlighted).any(axis=2)).mean(axis=0)[::-1] * len(frame) / PANEL_HEIGHT
    assert np.linalg.norm(center - face.landmarks[0]) < 0.08 * face.width
