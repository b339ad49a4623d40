"""Writes the same annotations as each tool does.

`videos` maps a path to its (first frame, exclusive end frame, label) triples, and `times` has each frame's start, plus
the video's end.
"""

import json

from pympi.Elan import Eaf

from tests.media_files import write_file

BORIS_HEADER = (
    "Observation id,Observation date,Description,Observation type,Source,Time offset (s),Coding duration,"
    "Media duration (s),FPS (frame/s),Subject,Observation duration by subject by observation,Behavior,"
    "Behavioral category,Behavior type,Start (s),Stop (s),Duration (s),Media file name,Comment start,Comment stop"
)


def write_interval_table(directory, videos, times):
    rows = [f"{path},,," for path, intervals in videos.items() if not intervals]
    rows += [f"{path},{times[a]:.3f},{times[b]:.3f},{label}" for path in videos for a, b, label in videos[path]]
    return write_file(directory / "labels.csv", "\n".join(["path,start,end,label", *rows]))


def format_boris_row(source, behavior, start, stop, offset=0, durations="60.000", subject="No focal subject"):
    behavior_type = "POINT" if start == stop else "STATE"
    return (
        f"{source},2024-05-02 10:00:00,,Media file,player #1:{source},{offset},60.000,{durations},29.970,{subject},9.0,"
        f"{behavior},Not defined,{behavior_type},{start:.3f},{stop:.3f},NA,{source.split(';')[0]},,"
    )


def write_boris_export(directory, videos, times):
    rows = [
        format_boris_row(f"C:/Users/ann/study/{path}", label, times[a] + 100, times[b] + 100, offset=100)
        for path, intervals in videos.items()
        for a, b, label in intervals or [(0, 0, "reviewed")]
    ]
    return write_file(directory / "aggregated.csv", "\r\n".join([BORIS_HEADER, *rows]))


def create_elan_document(path, tiers, time_origin=None):
    """`tiers` maps a name to its (start, end, value) triples, in milliseconds."""
    document = Eaf()
    document.add_linked_file(f"file:///D:/study/{path}", f"../{path}", "video/mp4", time_origin)
    for tier, annotations in tiers.items():
        document.add_tier(tier)
        for annotation in annotations:
            document.add_annotation(tier, *annotation)
    return document


def write_elan_files(directory, videos, times):
    directory.mkdir(parents=True, exist_ok=True)
    for index, (path, intervals) in enumerate(videos.items()):
        annotations = [(int(times[a] * 1000), int(times[b] * 1000), label) for a, b, label in intervals]
        create_elan_document(path, {"eyes": annotations}).to_file(directory / f"{index}.eaf")
    return directory


def create_label_studio_task(url, intervals, task_id=1, **data):
    results = [
        {
            "id": f"r{index}",
            "type": "timelinelabels",
            "from_name": "eyes",
            "to_name": "video",
            "value": {"ranges": [{"start": a + 1, "end": b}], "timelinelabels": [label]},
        }
        for index, (a, b, label) in enumerate(intervals)
    ]
    return {"id": task_id, "data": {"video": url, **data}, "annotations": [{"was_cancelled": False, "result": results}]}


def write_label_studio_export(directory, videos, times):
    tasks = [
        create_label_studio_task(f"/data/local-files/?d=study/{path}", intervals, index)
        for index, (path, intervals) in enumerate(videos.items(), 1)
    ]
    return write_file(directory / "project.json", json.dumps(tasks))


def create_openlabel_document(path, intervals, body_shift=-3, frame_count=1000):
    """With a negative `body_shift` the body camera starts first, so the document's frames precede the face's."""
    offset, actions = max(0, -body_shift), {}
    for a, b, label in intervals:
        action = actions.setdefault(label, {"name": "", "type": f"eyes/{label}", "frame_intervals": []})
        action["frame_intervals"].append({"frame_start": a + offset, "frame_end": b - 1 + offset})
    streams = {
        name: {
            "type": "camera",
            "uri": uri,
            "stream_properties": {"total_frames": frame_count, "sync": {"frame_shift": shift}},
        }
        for name, uri, shift in (("body_camera", "body.mp4", body_shift), ("face_camera", f"gA/{path}", 0))
    }
    actions = {str(uid): action for uid, action in enumerate(actions.values())}
    return {"openlabel": {"metadata": {"schema_version": "1.0.0"}, "streams": streams, "actions": actions}}


def write_openlabel_files(directory, videos, times):
    for index, (path, intervals) in enumerate(videos.items()):
        write_file(directory / f"{index}_ann.json", json.dumps(create_openlabel_document(path, intervals)))
    return directory


WRITERS = (write_interval_table, write_boris_export, write_elan_files, write_label_studio_export, write_openlabel_files)
