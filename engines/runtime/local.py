"""Runs image files through an engine in full batches, prepared as the service prepares them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtserve.detection.errors import InvalidError, TrtserveError
from trtserve.detection.image.decoding import pixels_of
from trtserve.detection.image.pictures import Picture, picture_from_file, picture_from_header, picture_from_pixels
from trtserve.detection.image.sources import DeviceFrame, Source
from trtserve.detection.image.sources import ImageFile as ImageFile
from trtserve.detection.image.sources import read_image as read_image
from trtserve.detection.results import Detections, Options, Pixels
from trtserve.detection.slicing.cutting import cut
from trtserve.detection.slicing.merging import merge
from trtserve.detection.slicing.tiles import Tile, plan_tiles
from trtserve.detection.spec import ModelSpec
from trtserve.engines.runtime.protocol import DeviceError, Engine, Progress, SlicingEngine


@dataclass(frozen=True, slots=True)
class PhotoDetections:
    """A photo's upright size, and what was detected in it."""

    width: int
    height: int
    detections: Detections


@dataclass(frozen=True, slots=True)
class LocalDetector:
    """A loaded engine with what it takes to feed it. `keep_jpeg` is its back end's `decodes_jpeg`."""

    engine: Engine
    spec: ModelSpec
    keep_jpeg: bool

    def picture(self, file: Source) -> Picture:
        """Reads and checks one file, or takes upright RGB pixels."""
        if isinstance(file, DeviceFrame):
            return file.picture()
        if isinstance(file, np.ndarray):
            return picture_from_pixels(file, self.spec)
        return picture_from_file(read_image(file), self.spec, keep_jpeg=self.keep_jpeg)

    def each(self, files: Sequence[Source], options: Options) -> Iterator[PhotoDetections | TrtserveError]:
        """A result for each file, in order. A bad file gives its error, and harms no other."""
        if options.slice:
            yield from self._each_sliced(files, options)
            return
        for start in range(0, len(files), self.engine.max_batch):
            batch = files[start : start + self.engine.max_batch]
            yield from self.run([self._picture_or_error(file) for file in batch], options)

    def run(
        self, pictures: Sequence[Picture | TrtserveError], options: Options
    ) -> Iterator[PhotoDetections | TrtserveError]:
        """A result for each picture, in order. An error keeps its place. Only files are sliced, so these are not."""
        good = [picture for picture in pictures if isinstance(picture, Picture)]
        size = self.engine.max_batch
        batches = (good[start : start + size] for start in range(0, len(good), size))
        results = (found for batch in batches for found in self.engine.detect(batch, [options] * len(batch)).results)
        for picture in pictures:
            if isinstance(picture, TrtserveError):
                yield picture
            elif isinstance(found := next(results), TrtserveError):
                yield found
            else:
                yield PhotoDetections(picture.width, picture.height, found)

    def all(
        self, files: Sequence[ImageFile], options: Options, progress: Progress = lambda _: None
    ) -> list[Detections]:
        """The detections in files that are known to be good."""
        results = []
        for file, seen in zip(files, self.each(files, options), strict=True):
            if isinstance(seen, TrtserveError):
                raise InvalidError(f"{file if isinstance(file, Path) else 'An image'} could not be run. {seen}")
            results.append(seen.detections)
            progress(len(results) / len(files))
        return results

    def _each_sliced(self, files: Sequence[Source], options: Options) -> Iterator[PhotoDetections | TrtserveError]:
        for file in files:
            try:
                image = read_image(file) if isinstance(file, Path) else file
                yield self._sliced_on_device(image, options) or self._sliced_on_cpu(pixels_of(image), options)
            except DeviceError:
                raise
            except TrtserveError as error:
                yield error

    def _sliced_on_device(self, image: bytes | Pixels | DeviceFrame, options: Options) -> PhotoDetections | None:
        if isinstance(image, np.ndarray) or not isinstance(self.engine, SlicingEngine):
            return None
        picture = image.picture() if isinstance(image, DeviceFrame) else picture_from_header(image)
        if picture is None:
            return None
        tiles = plan_tiles(picture.width, picture.height, options)
        batch = self.engine.detect_tiles(picture, tiles, options)
        return None if batch is None else _merged(tiles, batch.results, options)

    def _sliced_on_cpu(self, pixels: Pixels, options: Options) -> PhotoDetections:
        height, width = pixels.shape[:2]
        tiles = plan_tiles(width, height, options)
        found = []
        for start in range(0, len(tiles), self.engine.max_batch):
            pictures = [cut(pixels, tile, self.spec) for tile in tiles[start : start + self.engine.max_batch]]
            found += self.engine.detect(pictures, [options] * len(pictures)).results
        return _merged(tiles, found, options)

    def _picture_or_error(self, file: Source) -> Picture | TrtserveError:
        try:
            return self.picture(file)
        except TrtserveError as error:
            return error


def _merged(tiles: Sequence[Tile], results: Sequence[Detections | TrtserveError], options: Options) -> PhotoDetections:
    found = []
    for result in results:
        if isinstance(result, TrtserveError):
            raise result
        found.append(result)
    whole = tiles[0]
    return PhotoDetections(whole.right, whole.bottom, merge(tiles, found, options))
