import cv2
import numpy as np
import pytest

from input_pipeline.crops import CropSettings, compute_crop_geometry, crop_face
from input_pipeline.datasets.synthetic_faces import draw_face
from input_pipeline.faces.face import Face

UPRIGHT_FACE = Face(
    np.array([50.0, 35, 150, 165]), np.array([[78.0, 80], [122, 80], [100, 105], [82, 130], [118, 130]])
)


def test_crop_face_keeps_resolution_up_to_max_pixels():
    image = np.zeros((200, 200, 3), np.uint8)
    sizes = {crop_type: crop.shape[:2] for crop_type, crop in crop_face(image, UPRIGHT_FACE).items()}
    assert sizes == {
        **{"face": (130, 100), "face_margin": (182, 140), "eyes": (35, 85)},
        **{"left_eye": (30, 30), "right_eye": (30, 30), "mouth": (60, 60)},
    }
    capped = crop_face(image, UPRIGHT_FACE, settings=CropSettings(max_pixels=65))
    assert [capped[crop_type].shape[:2] for crop_type in ("face", "face_margin", "mouth")] == [
        (65, 50),
        (65, 50),
        (60, 60),
    ]


@pytest.mark.parametrize("degrees", [0, 25, -40])
@pytest.mark.parametrize("max_pixels", [256, 24, 12])
def test_crop_face_aligns_and_centers_eyes_at_any_roll(degrees, max_pixels):
    rotation = cv2.getRotationMatrix2D((100, 100), degrees, 1)
    face = Face(UPRIGHT_FACE.box, UPRIGHT_FACE.landmarks @ rotation[:, :2].T + rotation[:, 2])
    image = np.zeros((200, 200, 3), np.uint8)
    y, x = np.indices((200, 200))
    for channel, (column, row) in enumerate(face.landmarks[:2]):  # The right eye is red, the left green.
        image[..., channel] = 255 * np.exp(-((x - column) ** 2 + (y - row) ** 2) / 30)
    crops = crop_face(image, face, settings=CropSettings(max_pixels=max_pixels))

    def compute_centroid(crop_type, channel):
        moments, (rows, columns) = cv2.moments(crops[crop_type][..., channel].copy()), crops[crop_type].shape[:2]
        return (moments["m10"] / moments["m00"] + 0.5) / columns, (moments["m01"] / moments["m00"] + 0.5) / rows

    np.testing.assert_allclose([compute_centroid("right_eye", 0), compute_centroid("left_eye", 1)], 0.5, atol=0.01)
    np.testing.assert_allclose(
        [compute_centroid("eyes", 0), compute_centroid("eyes", 1)], [[0.24, 0.5], [0.76, 0.5]], atol=0.03
    )
    to_image, (columns, rows) = compute_crop_geometry(face, "left_eye")
    np.testing.assert_allclose(to_image @ [(columns - 1) / 2, (rows - 1) / 2, 1], face.landmarks[1])


def test_crop_face_replicates_image_border():
    crops = crop_face(np.full((60, 60, 3), 9, np.uint8), UPRIGHT_FACE)
    assert crops["face"].shape == (130, 100, 3)
    assert all((crop == 9).all() for crop in crops.values())


def test_crop_face_isolates_synthetic_eyes_and_mouth():
    def draw_crops(**openings):
        return crop_face(*draw_face(np.random.default_rng(0), **openings))

    neutral, closed, yawning = draw_crops(), draw_crops(eye_opening=0), draw_crops(mouth_opening=1)
    for other, changed in ((closed, {"eyes", "left_eye", "right_eye"}), (yawning, {"mouth"})):
        crop_types = ("eyes", "left_eye", "right_eye", "mouth")
        assert {
            crop_type
            for crop_type in crop_types
            if np.abs(other[crop_type] - neutral[crop_type].astype(int)).mean() > 5
        } == changed
