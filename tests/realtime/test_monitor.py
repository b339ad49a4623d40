import csv
import dataclasses
import io
import itertools
import threading
import zipfile

import cv2
import numpy as np
import pytest

from input_pipeline.media.images import read_image
from swin_flax.core.errors import UserError
from swin_flax.inference.loading import open_model
from swin_flax.inference.model import PACKAGED_BUNDLE
from swin_flax.realtime.monitor import Monitor
from swin_flax.realtime.policy.alert_policy import AlertPolicy
from swin_flax.realtime.records import CLOSURE_GRADES
from swin_flax.realtime.settings import MonitorSettings
from swin_flax.realtime.sinks.frame_table import FrameTableWriter, read_measurements
from swin_flax.weights.metadata import read_info
from tests.media_files import darken_image

CLIPS = ("long_closure.avi", "lowered_lids.avi", "glasses_glare.avi")


def map_frames(transform):
    return lambda frames: ((transform(image), time) for image, time in frames)


def rotate_frames(degrees):
    return map_frames(lambda image: cv2.warpAffine(image, cv2.getRotationMatrix2D((320, 240), degrees, 1), (640, 480)))


def drop_random_frames(frames):
    rng = np.random.default_rng(0)
    return (frame for frame in frames if rng.random() < 0.5)


def darken_with_noise(frames):
    noise = np.random.default_rng(0).normal(0, 2, (7, 480, 640, 1)).astype(np.float32)
    for (image, time), frame_noise in zip(frames, itertools.cycle(noise)):
        yield cv2.convertScaleAbs(image * np.float32(0.3) + frame_noise), time


VARIANTS = {
    "as recorded": lambda frames: frames,
    "5 fps": lambda frames: itertools.islice(frames, 0, None, 6),
    "10 fps": lambda frames: itertools.islice(frames, 1, None, 3),
    "60 fps": lambda frames: ((image, time + half) for image, time in frames for half in (0, 1 / 60)),
    "uneven rate": drop_random_frames,
    "mirrored": map_frames(lambda image: cv2.flip(image, 1)),
    "on its side": map_frames(lambda image: cv2.rotate(image, cv2.ROTATE_90_CLOCKWISE)),
    "on its other side": map_frames(lambda image: cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE)),
    "upside down": map_frames(lambda image: cv2.rotate(image, cv2.ROTATE_180)),
    "tilted left": rotate_frames(15),
    "tilted right": rotate_frames(-15),
    "leaning left": rotate_frames(35),
    "leaning right": rotate_frames(-35),
    "dim": map_frames(lambda image: cv2.convertScaleAbs(image, alpha=0.5)),
    "dark": map_frames(lambda image: cv2.convertScaleAbs(image, alpha=0.25)),
    "deep shadows": map_frames(lambda image: cv2.LUT(image, (255 * np.linspace(0, 1, 256) ** 1.8).astype(np.uint8))),
    "noisy night": darken_with_noise,
    "grayscale": map_frames(lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)),
    "half size": map_frames(lambda image: cv2.resize(image, (320, 240), interpolation=cv2.INTER_AREA)),
    "triple size": map_frames(lambda image: cv2.resize(image, (1920, 1440))),
}
# The first is model-labelled from the clip, and the others contain frames that yawn_frames labels as yawns.
YAWNS = dict(zip(CLIPS, ([(5.2, 8.6)], [(0.2, 4.3), (11.7, 16.0)], [(4.3, 9.7)]), strict=True))
FAST_VARIANTS = ("as recorded", "5 fps")


def run_monitor(frames, monitor=None):
    monitor = monitor or Monitor()
    results = [dataclasses.replace(monitor.update(image, time), image=None) for image, time in frames]
    return results, [event for result in results for event in result.events] + monitor.finish()


def assert_alarms_match_labels(clip, events):
    closures = [(event.start, event.end) for event in events if event.type in CLOSURE_GRADES[1:]]
    assert closures == ([pytest.approx((5.8, 9.4), abs=0.5)] if clip == CLIPS[0] else [])
    assert sum(event.type == "alarm" for event in events) == len(closures)
    assert not [event for event in events if event.type in ("sleep", "nod", "distraction")]
    yawns = [(event.start, event.end) for event in events if event.type == "yawn"]
    assert len(yawns) == len(YAWNS[clip])
    for (start, end), (labeled_start, labeled_end) in zip(yawns, YAWNS[clip], strict=True):
        assert labeled_start - 1 < start < (labeled_start + labeled_end) / 2 < end < labeled_end + 1


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=[] if v in FAST_VARIANTS else pytest.mark.slow) for v in VARIANTS]
)
def test_monitor_alarms_only_on_labeled_closure(read_clip, clip, variant):
    assert_alarms_match_labels(clip, run_monitor(VARIANTS[variant](read_clip(clip)))[1])


@pytest.mark.parametrize("clip", CLIPS)
def test_monitor_alarms_under_combined_transforms(read_clip, clip):
    frames = read_clip(clip, every=3)
    for variant in ("mirrored", "dim", "grayscale", "on its side"):
        frames = VARIANTS[variant](frames)
    assert_alarms_match_labels(clip, run_monitor(frames)[1])


def test_monitor_alarms_on_time_in_low_light(read_clip):
    def find_alarm_time(gain, noise_sigma):
        rng = np.random.default_rng(0)
        frames = ((darken_image(image, gain, noise_sigma, rng), time) for image, time in read_clip(CLIPS[0], 4.5, 7.3))
        return next(event.raised_at for event in run_monitor(frames)[1] if event.type == "alarm")

    assert find_alarm_time(0.2, 4) == pytest.approx(find_alarm_time(1, 0), abs=0.3)


def test_monitor_reads_open_eyes_of_dark_faces_in_low_light(clips):
    rng, states = np.random.default_rng(0), []
    with zipfile.ZipFile(clips.parent / "portraits.zip") as archive:
        for row in csv.DictReader(archive.read("portraits.csv").decode().splitlines()):
            if row["ethnicity"] == "black":
                image = read_image(archive.read(row["path"]))
                frames = ((darken_image(image, 0.1, 4, rng), index / 10) for index in range(6))
                states += [result.state for result in run_monitor(frames)[0]]
    assert states.count("open") >= 0.85 * len(states) > 0


def test_monitor_holds_alarm_while_face_is_lost(read_clip):
    frames = ((image * (not 7.5 < time < 11.6), time) for image, time in read_clip(CLIPS[0], 4, 13, every=3))
    results, events = run_monitor(frames)
    assert all(result.alarm for result in results if 7.3 < result.time < 11.6)
    assert {result.state for result in results if 7.5 < result.time < 11.6} == {"unknown"}
    assert not results[-1].alarm
    assert [event.type for event in events].count("face_lost") == 1


@pytest.mark.parametrize("intensity", [15, 130, 250])
def test_monitor_reports_occluded_eyes_as_unknown(read_clip, intensity):
    frames = list(read_clip(CLIPS[0], 0, 3, every=3))
    occluded_frames = []
    for (image, time), result in zip(frames, run_monitor(frames)[0], strict=True):
        for x, y in result.face.landmarks[:2].round().astype(int).tolist():
            cv2.ellipse(image, (x, y), (36, 24), 0, 0, 360, (intensity,) * 3, cv2.FILLED)
        occluded_frames.append((image, time))
    results, _ = run_monitor(occluded_frames)
    assert {result.state for result in results} == {"unknown"}


@pytest.mark.parametrize("eye_index", [0, 1])
@pytest.mark.parametrize("color", [(190, 150, 130), (15, 15, 15)])
def test_monitor_alarms_with_one_occluded_eye(read_clip, eye_index, color):
    frames = list(read_clip(CLIPS[0], 3, 9.4, every=3))
    for (image, _), result in zip(frames, run_monitor(frames)[0], strict=True):
        axes = round(0.19 * result.face.width), round(0.14 * result.face.width)
        cv2.ellipse(image, result.face.landmarks[eye_index].astype(int).tolist(), axes, 0, 0, 360, color, cv2.FILLED)
    (alarm,) = [event for event in run_monitor(frames)[1] if event.type == "alarm"]
    assert 6 < alarm.raised_at < 8.2


def test_monitor_reports_blink_with_uncertain_frames_once(read_clip):
    blinks = [(event.start, event.end) for event in run_monitor(read_clip(CLIPS[0], 11.6, 13.2))[1]]
    assert blinks == [pytest.approx((12.48, 12.71), abs=0.04)]


def test_monitor_ignores_passenger_while_driver_is_lost(read_clip):
    def generate_frames():
        for (driver, time), (passenger, _) in zip(
            read_clip(CLIPS[1], 10, 13.3, every=3), read_clip(CLIPS[0], 5.9, 9.2, every=3), strict=False
        ):
            small = cv2.copyMakeBorder(cv2.resize(passenger, (480, 360)), 60, 60, 0, 0, cv2.BORDER_CONSTANT)
            yield np.hstack([small, driver * (time < 11)]), time

    results, events = run_monitor(generate_frames())
    assert results[0].face.center[0] > 480
    assert results[-1].face is None
    assert "alarm" not in [event.type for event in events]


@pytest.mark.parametrize(("seat", "expected_causes"), [(None, ["driver_ambiguous"]), ("left", [])])
def test_monitor_warns_of_two_similar_faces_without_seat(read_clip, seat, expected_causes):
    frames = ((np.hstack([image, image]), time) for image, time in read_clip(CLIPS[0], 0, 3.5, every=6))
    events = run_monitor(frames, Monitor(seat=seat, live=True))[1]
    assert [event.details["cause"] for event in events if event.type == "warning"] == expected_causes


def test_monitor_tracks_face_across_resolution_change(read_clip):
    frames = ((image[::3, ::3] if time > 0.5 else image, time) for image, time in read_clip(CLIPS[0], 0, 1, every=3))
    assert all(result.face for result in run_monitor(frames)[0])


class FakeYawnModel:
    """Returns `probability` for the positive class, and blocks while `is_unblocked` is clear."""

    def __init__(self):
        self.info = dataclasses.replace(
            read_info(PACKAGED_BUNDLE), class_names=("no_yawn", "yawn"), positive_class="yawn"
        )
        self.probability, self.genders, self.is_unblocked = 0.0, set(), threading.Event()
        self.is_unblocked.set()

    def predict_probabilities(self, images, gender):
        assert self.is_unblocked.wait(20)
        self.genders |= set(gender.tolist())
        return np.tile([1 - self.probability, self.probability], (len(gender), 1))


def test_monitor_smooths_auxiliary_model(read_clip):
    model = FakeYawnModel()

    def generate_frames():
        for image, time in read_clip(CLIPS[0], 0, 5, every=3):
            model.probability = float(0.35 < time < 0.55 or 2 < time < 4)
            yield image, time

    (yawn,) = [event for event in run_monitor(generate_frames(), Monitor(model, gender="F"))[1] if event.type == "yawn"]
    assert (yawn.start, yawn.end) == pytest.approx((2.4, 4.4), abs=0.25)
    assert model.genders == {1}


def test_monitor_does_not_block_on_live_auxiliary_model(read_clip):
    model = FakeYawnModel()
    monitor = Monitor(model, live=True)
    model.is_unblocked.clear()
    results, _ = run_monitor(read_clip(CLIPS[0], 0, 1, every=3), monitor)
    model.is_unblocked.set()
    assert (results[-1].state, results[-1].others) == ("open", {"yawn": None})


def test_monitor_renames_auxiliary_class_that_is_an_event_type():
    model = FakeYawnModel()
    model.info = dataclasses.replace(model.info, class_names=("awake", "sleep"), positive_class="sleep")
    assert Monitor(model, detector="haar").update(None, 0).others == {"sleep_model": None}


def test_monitor_rejects_model_with_nan_output():
    model = FakeYawnModel()
    model.probability = np.nan
    with pytest.raises(UserError, match="not a number"):
        Monitor(model, detector="haar")


def test_frame_table_replays_to_identical_results(read_clip):
    model, file = FakeYawnModel(), io.StringIO()
    frames = list(read_clip(CLIPS[0], 5, 8, every=3))
    frames += [(frames[-1][0], 8 + index / 3) for index in range(17)] + [(None, 14), (frames[0][0], 16)]
    model.probability = 0.912345
    results, events = run_monitor(frames, Monitor(model))
    assert {"alarm", "yawn", "source_frozen", "source_lost"} <= {event.type for event in events}
    table = FrameTableWriter(file, ["yawn"])
    for result in results:
        table.write_result(result)
    policy = AlertPolicy(MonitorSettings(), ["yawn"])
    replayed = [policy.update(row) for _, row in read_measurements(file.getvalue().splitlines(), "table", ["yawn"])]
    assert replayed == [dataclasses.replace(result, face=None) for result in results]


def test_monitor_rejects_invalid_frames_times_and_models():
    monitor = Monitor(detector="haar")
    assert monitor.update(np.zeros((1, 1), np.uint8), 1.7e9).state == "unknown"
    for frame, time in [(np.zeros((8, 8, 3)), 2e9), (np.zeros((3, 8, 8), np.uint8), 2e9), (None, 0), (None, np.nan)]:
        with pytest.raises(UserError):
            monitor.update(frame, time)
    with pytest.raises(UserError, match="one of each type"):
        Monitor([open_model(None), open_model(None)])
