"""Reads the true objects of photos from COCO JSON or from YOLO text labels, matching classes by name."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, ValidationError

from detection.errors import InvalidError
from detection.labels import read_labels
from detection.scoring import Truth

_CLASS_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_MARGIN = 0.1
"""Labelling tools let a box overhang its photo a little. Fractions further out than this are pixels or percent."""

_Row = tuple[float, float, float, float, int, bool]
"""Corners, the model's class id, and whether the box is a crowd."""


@dataclass(frozen=True, slots=True)
class Labelled:
    """One photo's objects, with corners in pixels or, if `fractions`, from 0 to 1."""

    rows: tuple[_Row, ...]
    fractions: bool = False
    size: tuple[float, float] | None = None
    """The width and height that the annotations give for the photo."""


@dataclass(frozen=True, slots=True)
class Annotations:
    """The photos that the annotations cover, and notes on what was left out."""

    photos: Mapping[Path, Labelled]
    notes: tuple[str, ...]

    def truth(self, photo: Path, width: int, height: int) -> Truth:
        """A photo's objects, given its upright size."""
        labelled = self.photos[photo]
        if labelled.size is not None and labelled.size != (width, height):
            raise InvalidError(
                f"{photo} is {width} x {height} pixels upright, but was annotated at {labelled.size[0]:g} x "
                f"{labelled.size[1]:g}. Use the photos that were annotated, neither resized nor turned."
            )
        rows = np.array(labelled.rows, np.float32).reshape(-1, 6)
        scale = np.array((width, height) * 2 if labelled.fractions else 1, np.float32)
        return Truth(rows[:, :4] * scale, rows[:, 4].astype(np.int64), rows[:, 5] > 0)


def read_annotations(source: Path, photos: Sequence[Path], labels: Sequence[str]) -> Annotations:
    """`source` is a COCO JSON file or a folder of YOLO text files. `labels` are the model's class names."""
    classes = _Classes(labels)
    try:
        found, notes = (_read_yolo if source.is_dir() else _read_coco)(source, photos, classes)
    except OSError as error:
        raise InvalidError(f"Cannot read the annotations {error.filename}: {error.strerror}.") from None
    unknown = ", ".join(map(repr, list(classes.unknown)[:8]))
    if not any(labelled.rows for labelled in found.values()):
        raise InvalidError(
            f"The classes in {source} ({unknown}) are not the model's ({', '.join(map(repr, labels[:8]))}). "
            "Classes are matched by name: build with --labels FILE to name the model's."
            if unknown and found
            else f"{source} labels no object in any of the {len(photos)} photos. Photos are matched by file name."
        )
    if unknown:
        notes.append(f"{classes.unknown.total()} objects of classes that the model lacks were left out: {unknown}.")
    return Annotations(found, tuple(notes))


class _Classes:
    """Finds the model's class of a name. `Traffic_Light` is `traffic light`, unless the model has both."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self.unknown: Counter[str] = Counter()
        self._exact = {label: index for index, label in enumerate(labels)}
        self._loose = {self._fold(label): index for index, label in enumerate(labels)}

    def find(self, name: str) -> int | None:
        index = self._exact.get(name, self._loose.get(self._fold(name)))
        if index is None:
            self.unknown[name] += 1
        return index

    @staticmethod
    def _fold(name: str) -> str:
        return " ".join(re.sub("[_-]", " ", unicodedata.normalize("NFKC", name)).casefold().split())


class _Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class _Image(_Entry):
    id: str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(_Entry):
    id: str
    name: str


class _Object(_Entry):
    image_id: str
    category_id: str
    bbox: tuple[float, float, NonNegativeFloat, NonNegativeFloat]
    iscrowd: bool | None = False


class _Coco(_Entry):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object]


class _Dataset(_Entry):
    names: list[str] | dict[int, str]


def _read_coco(file: Path, photos: Sequence[Path], classes: _Classes) -> tuple[dict[Path, Labelled], list[str]]:
    try:
        coco = _Coco.model_validate(json.loads(file.read_bytes()))
    except (ValueError, RecursionError) as error:
        problem = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = f"{'.'.join(map(str, problem['loc'])) or 'top level'}: {problem['msg']}" if problem else error
        raise InvalidError(
            f"{file} is not COCO JSON ({cause}). Give a file with images, categories and annotations, "
            "or a folder of YOLO text labels."
        ) from None
    names = {category.id: category.name for category in coco.categories}
    rows: dict[str, list[_Row]] = {image.id: [] for image in coco.images}
    if len(rows) < len(coco.images):
        raise InvalidError(f"{file} gives two images the same id. Export it again.")
    for index, item in enumerate(coco.annotations):
        if item.category_id not in names or item.image_id not in rows:
            raise InvalidError(f"{file}: annotations.{index} names a category or an image that the file lacks.")
        if (class_id := classes.find(names[item.category_id])) is not None:
            x, y, width, height = item.bbox
            rows[item.image_id].append((x, y, x + width, y + height, class_id, bool(item.iscrowd)))
    matches = _pair(photos, [image.file_name for image in coco.images], with_suffix=True)
    found = {}
    for photo, index in matches.items():
        image = coco.images[index]
        size = (image.width, image.height) if image.width and image.height else None
        found[photo] = Labelled(tuple(rows[image.id]), size=size)
    missing = len(photos) - len(found)
    return found, [f"{missing} photos are not in {file.name!r}, and were left out."] if missing else []


def _read_yolo(folder: Path, photos: Sequence[Path], classes: _Classes) -> tuple[dict[Path, Labelled], list[str]]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".txt")
    # Exports keep the names beside the labels, or above `labels/` or `labels/val/`.
    places = [folder, *folder.resolve().parents[:2]]
    listed = next((place / name for place in places for name in _CLASS_FILES if (place / name).is_file()), None)
    names = _class_names(listed) if listed else classes.labels
    notes = [f"Class names are from {str(listed)!r}." if listed else "With no classes.txt, class ids are the model's."]
    matches = _pair(photos, [path.relative_to(folder).as_posix() for path in files], with_suffix=False)
    found = {photo: Labelled(()) for photo in photos}
    for photo, index in matches.items():
        found[photo] = Labelled(tuple(_yolo_rows(files[index], names, classes)), fractions=True)
    if missing := len(photos) - len(matches):
        notes.append(f"{missing} photos have no label file, and count as showing no objects.")
    return found, notes


def _class_names(file: Path) -> Sequence[str]:
    try:
        if file.suffix != ".yaml":
            return read_labels(file.read_bytes())
        # This loader leaves every value text, so a class named `no` or `007` keeps its name.
        names = _Dataset.model_validate(yaml.load(file.read_bytes(), yaml.BaseLoader)).names
        return names if isinstance(names, list) else [names[index] for index in range(len(names))]
    except InvalidError as error:
        raise InvalidError(f"{file}: {error}") from None
    except (yaml.YAMLError, ValidationError, KeyError):
        raise InvalidError(f"{file} must be YAML whose `names` lists the classes, or numbers them from 0.") from None


def _yolo_rows(file: Path, names: Sequence[str], classes: _Classes) -> Iterable[_Row]:
    for number, line in enumerate(file.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            index, *values = map(float, line.split())
        except ValueError:
            index, values = 0, []
        where = f"{file}, line {number} ({line[:60]!r})"
        if len(values) < 4 or len(values) % 2 or not all(-_MARGIN <= value <= 1 + _MARGIN for value in values):
            raise InvalidError(f"{where} is not `class x y width height` in fractions of the photo, as UTF-8 text.")
        if index not in range(len(names)):
            raise InvalidError(f"{where}: class ids run from 0 to {len(names) - 1}. Put their names in classes.txt.")
        if len(values) == 4:
            x, y, width, height = values
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        # More than four values are a polygon, which counts as its bounding box.
        xs, ys = values[::2], values[1::2]
        if (class_id := classes.find(names[int(index)])) is not None:
            yield min(xs), min(ys), max(xs), max(ys), class_id, False


def _pair(photos: Sequence[Path], names: Sequence[str], *, with_suffix: bool) -> dict[Path, int]:
    """For each photo, the index of the name that shares its file name. Folders decide between equal file names."""

    def parts(name: str) -> list[str]:
        *folders, last = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
        return [last if with_suffix else last.rpartition(".")[0], *folders[::-1]]

    named, taken = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        named[parts(name)[0]].append(index)
    for photo in photos:
        taken[parts(photo.name)[0]].append(photo)
    pairs = {}
    for key, rivals in taken.items():
        likeness = {
            (photo, index): _common(parts(photo.as_posix()), parts(names[index]))
            for photo in rivals
            for index in named[key]
        }
        for (photo, index), depth in likeness.items():
            others = [likeness[photo, other] for other in named[key] if other != index]
            others += [likeness[rival, index] for rival in rivals if rival != photo]
            if depth < max(others, default=0):
                continue
            if depth in others:
                raise InvalidError(
                    f"It is ambiguous whether {names[index]} in the annotations is {photo}, as others have the same "
                    "file name. Give each photo its own name, or the annotations the photos' folders."
                )
            pairs[photo] = index
    return pairs


def _common(first: list[str], second: list[str]) -> int:
    return next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
