"""Manifests, subject tables and subject ids."""

import contextlib
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from input_pipeline.datasets.dataset import normalize_subject_id
from input_pipeline.datasets.registry import read_dataset
from input_pipeline.datasets.subjects import resolve_subjects
from swin_flax.core.errors import UserError
from tests.media_files import read_all_records, write_file, write_images


def write_manifest(root, subjects, column="subject"):
    """One image for each entry of `subjects`."""
    write_images(root, [f"{index}.png" for index in range(len(subjects))])
    rows = [f"{index}.png,{('open', 'closed')[index % 2]},{subject}" for index, subject in enumerate(subjects)]
    return write_file(root / "manifest.csv", "\n".join([f"path,label,{column}", *rows])).parent


@pytest.mark.parametrize(
    "spellings",
    [
        ["007", "7", "7.0", "\N{FULLWIDTH DIGIT SEVEN}"],
        ["P01", "P1", "p1", "p_001", "P-1", "P 1", "P1\N{ZERO WIDTH SPACE}"],
        ["José Díaz", unicodedata.normalize("NFD", "José Díaz"), "JOSÉ_DÍAZ", "josé\N{NO-BREAK SPACE}díaz"],
        ["s01_t02", "S1-T2"],
    ],
)
def test_normalize_subject_id_merges_spellings(spellings):
    assert len(set(map(normalize_subject_id, spellings))) == 1


def test_normalize_subject_id_separates_distinct_ids():
    ids = ["1", "-1", "10", "1.5", "1.05", "p1", "p10", "p100", "s1", "1-10", "11-0", "110", "Ann A", "Anna"]
    assert len(set(map(normalize_subject_id, ids))) == len(ids)


def test_prepare_keeps_spellings_of_subject_in_one_split(tmp_path, prepare):
    names = [f"Zoë{number}" for number in range(1, 6)]
    spellings = [
        spelling for name in names for spelling in (name, unicodedata.normalize("NFD", name), f"ZOË0{name[3]}")
    ]
    shards = prepare("manifest", write_manifest(tmp_path / "in", spellings), "--cropped", "eye")
    counts = [list(split["subject_examples"].values()) for split in shards.summary["splits"].values()]
    assert counts == [[3, 3, 3], [3], [3]]


def test_manifest_infers_subjects_from_participant_column(tmp_path, prepare):
    source = write_manifest(tmp_path / "in", list("aabbcc"), column="Participant ID")
    splits = prepare("manifest", source, "--cropped", "eye").summary["splits"]
    assert sorted(split["subjects"] for split in splits.values()) == [["a"], ["b"], ["c"]]


def test_subject_table_adds_attributes(tmp_path, prepare):
    source = write_manifest(tmp_path / "in", ["p01", "p02", "p03"])
    table = write_file(tmp_path / "subjects.csv", "subject,gender,Age Group\nP1,F,young\nP2,M,old\nP3,M,\n")
    records = read_all_records(prepare("manifest", source, "--cropped", "eye", "--subjects", table))
    expected = {"p01": {"age_group": "young"}, "p02": {"age_group": "old"}, "p03": {}}
    assert {record.subject: record.attributes for record in records} == expected
    write_file(table, table.read_text().replace("old", "young"))
    with pytest.raises(UserError, match="--overwrite"):
        prepare("manifest", source, "--cropped", "eye", "--subjects", table)


@pytest.mark.parametrize("columns", ["start,end", "Start (s),End (s)", "onset,duration"])
def test_manifest_reads_time_columns_as_intervals_of_videos_only(tmp_path, columns):
    write_file(tmp_path / "b.mp4", "")
    write_file(tmp_path / "manifest.csv", f"path,label,{columns}\na.png,open,1,2\nb.mp4,open,,\n")
    image, video = read_dataset("manifest", tmp_path)[0].items
    assert (list(image.attributes.values()), video.label) == (["1", "2"], "open")
    write_file(tmp_path / "manifest.csv", f"path,label,{columns}\nb.mp4,open,0,2\nb.mp4,closed,6,9\n")
    (video,) = read_dataset("manifest", tmp_path)[0].items
    assert [video.get_label(0, time) for time in (1, 2, 7)] == ["open", None, "closed"]


def test_manifest_lists_files_that_it_omits(tmp_path):
    write_images(tmp_path / "data", ["a.png", "B.png", "c.png"])
    write_file(tmp_path / "data/manifest.csv", "path,label\na.png,open\nb.png,closed\n")
    assert read_dataset("manifest", tmp_path)[0].ignored == {"data/c.png": "the manifest does not list it"}


CELLS = ["a.png", "b.mp4", "../..", "open", "closed", "F", "test", "007", "1e999", "-1", "é", "", " ", '"', "\0", "'="]
COLUMNS = ["subject", "gender", "split", "frame", "start", "end", "class", "driver", "id", "path", ""]
FRAGMENTS = st.sampled_from([*(cell.encode() for cell in CELLS), *[b","] * 8, b";", b"\n", b"\n", b"\r", b"\xff"])


@settings(
    derandomize=True, max_examples=100, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.lists(st.sampled_from(COLUMNS), max_size=4, unique=True), st.lists(FRAGMENTS, max_size=20).map(b"".join))
def test_manifest_and_subject_table_raise_only_user_errors(tmp_path, columns, body):
    header = ",".join(["path", "label", *columns]).encode()
    path = write_file(tmp_path / "manifest.csv", header + b"\nc.png,open," + body)
    with contextlib.suppress(UserError):
        dataset = resolve_subjects(read_dataset("manifest", path)[0], None, None)
        assert all(item.path and item.label for item in dataset.items)
        resolve_subjects(dataset, None, path)
