import json
from pathlib import Path

import pytest

from detection.annotations import read_annotations
from detection.errors import InvalidError

LABELS = ("cat", "traffic light")
PHOTO = Path("images/a.jpg")


def coco(file, encoding="utf-8", **changes):
    dataset = {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 200, "height": 100}],
        "categories": [{"id": 1, "name": "Traffic_Light"}, {"id": 2, "name": "cat"}, {"id": 3, "name": "dog"}],
        "annotations": [
            {"image_id": 7, "category_id": category, "bbox": [10, 20, 30, 40], "iscrowd": int(category == 2)}
            for category in (1, 2, 3)
        ],
    }
    file.write_text(json.dumps(dataset | changes), encoding)
    return file


def yolo(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode())
    return folder


def truth_of(source):
    return read_annotations(source, [PHOTO], LABELS).truth(PHOTO, 200, 100)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_classes_are_matched_by_name_and_what_is_left_out_is_said(tmp_path, encoding):
    annotations = read_annotations(coco(tmp_path / "a.json", encoding), [PHOTO, Path("b.jpg")], LABELS)
    truth = annotations.truth(PHOTO, 200, 100)
    assert truth.boxes.tolist() == [[10, 20, 40, 60]] * 2
    assert (truth.class_ids.tolist(), truth.crowd.tolist()) == ([1, 0], [False, True])
    assert "1 photos are not in 'a.json'" in annotations.notes[0] and "'dog'" in annotations.notes[1]


def test_folders_tell_photos_of_one_name_apart(tmp_path):
    images = [{"id": 7, "file_name": "C:\\set\\day\\a.jpg"}, {"id": 8, "file_name": "night/a.jpg"}]
    photos = [Path("/x/night/a.jpg"), Path("/x/day/a.jpg"), Path("/x/dusk/a.jpg")]
    found = read_annotations(coco(tmp_path / "a.json", images=images), photos, LABELS).photos
    assert {photo.parent.name: len(labelled.rows) for photo, labelled in found.items()} == {"night": 0, "day": 2}


def test_two_photos_cannot_share_one_entry(tmp_path):
    with pytest.raises(InvalidError, match="ambiguous"):
        read_annotations(coco(tmp_path / "a.json"), [Path("day/a.jpg"), Path("night/a.jpg")], LABELS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"images": [{"id": 7, "file_name": "a.jpg", "width": 100, "height": 200}]}, "annotated at 100 x 200"),
        ({"images": [{"id": 7, "file_name": "other.jpg"}]}, "matched by file name"),
        ({"images": []}, "annotations.0 names"),
        ({"categories": [{"id": number, "name": f"class{number}"} for number in (1, 2, 3)]}, "--labels"),
        ({"annotations": [{"image_id": 7, "category_id": 1, "bbox": [1, 2]}]}, "annotations.0.bbox"),
        ({"annotations": [{"image_id": 7, "category_id": 1, "bbox": [9, 9, -2, 2]}]}, "annotations.0.bbox"),
    ],
)
def test_coco_that_does_not_fit_is_explained(tmp_path, changes, cause):
    with pytest.raises(InvalidError, match=cause):
        truth_of(coco(tmp_path / "a.json", **changes))


@pytest.mark.parametrize(
    "text",
    ["1 0.5 0.5 0.2 0.4", "\ufeff1 0.5 0.5 0.2 0.4\r\n\r\n", " 1.0\t.5  5e-1 0.2 0.4 \n", "1 .4 .3 .6 .3 .5 .7\n"],
)
def test_yolo_lines_give_the_same_box_however_they_are_saved(tmp_path, text):
    truth = truth_of(yolo(tmp_path, {"a.txt": text, "._a.txt": "\0"}))
    assert truth.boxes.tolist() == [pytest.approx([80, 30, 120, 70])]
    assert truth.class_ids.tolist() == [1]


@pytest.mark.parametrize(
    "names",
    [
        {"labels/val/classes.txt": "traffic light\r\ncat\r\n"},
        {"data.yaml": "nc: 2\nnames: ['traffic light', 'cat']"},
        {"data.yaml": "names:\n  1: cat\n  0: traffic light\n  2: no"},
    ],
)
def test_yolo_class_ids_follow_the_datasets_own_names(tmp_path, names):
    yolo(tmp_path, names | {"labels/val/a.txt": "0 0.5 0.5 0.2 0.4"})
    assert truth_of(tmp_path / "labels" / "val").class_ids.tolist() == [1]


def test_a_photo_without_a_yolo_file_shows_nothing(tmp_path):
    annotations = read_annotations(yolo(tmp_path, {"b.txt": "0 .5 .5 .1 .1"}), [PHOTO, Path("b.png")], LABELS)
    assert annotations.truth(PHOTO, 200, 100).boxes.shape == (0, 4)
    assert "1 photos have no label file" in annotations.notes[1]


@pytest.mark.parametrize(
    "line", ["0 100 50 20 40", "0 0,5 0,5 0,2 0,4", "2 .5 .5 .2 .4", "0 .5 .5 .2 .4 .9", "0 nan .5 .2 .4", "cat"]
)
def test_a_wrong_yolo_line_is_named(tmp_path, line):
    with pytest.raises(InvalidError, match=r"a\.txt, line 2"):
        truth_of(yolo(tmp_path, {"a.txt": f"0 .5 .5 .2 .4\n{line}"}))
