"""Cuts tiles of a picture that the CPU decoded. A GPU cuts those of a JPEG in its letterbox kernel."""

from trtserve.detection.image.pictures import Picture, picture_from_pixels
from trtserve.detection.results import Pixels
from trtserve.detection.slicing.tiles import Tile
from trtserve.detection.spec import ModelSpec


def cut(pixels: Pixels, tile: Tile, spec: ModelSpec) -> Picture:
    """A picture of the tile's size, so that an engine answers in the tile's own pixels."""
    return picture_from_pixels(pixels[tile.top : tile.bottom, tile.left : tile.right], spec)
