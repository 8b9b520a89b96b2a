"""Drawing in fractions of a box, so that one description of a shape serves every size, direction and light."""

from __future__ import annotations

from dataclasses import dataclass, replace

from PIL import ImageDraw

Colour = tuple[int, int, int]
Box = tuple[float, float, float, float]


def blend(start: Colour, end: Colour, share: float) -> Colour:
    """The colour that lies `share` of the way from `start` to `end`."""
    red, green, blue = (round(a + (b - a) * share) for a, b in zip(start, end, strict=True))
    return red, green, blue


@dataclass(frozen=True)
class Pen:
    """Draws with (0, 0) at the top left of `frame` and (1, 1) at its bottom right. A reversed frame mirrors."""

    canvas: ImageDraw.ImageDraw
    frame: Box
    light: Colour

    @property
    def aspect(self) -> float:
        """The frame's width over its height."""
        left, top, right, bottom = self.frame
        return abs(right - left) / (bottom - top)

    def within(self, box: Box) -> Pen:
        """A pen whose frame is `box` of this one."""
        return replace(self, frame=(*self._point(*box[:2]), *self._point(*box[2:])))

    def mirrored(self) -> Pen:
        """A pen that swaps left and right."""
        return self.within((1, 0, 0, 1))

    def glowing(self) -> Pen:
        """A pen for lamps and the sky, which keep their colour whatever the light."""
        return replace(self, light=(255, 255, 255))

    def rectangle(self, box: Box, colour: Colour) -> None:
        """Fill a rectangle."""
        self.canvas.rectangle(self._pixels(box), self._lit(colour))

    def rounded(self, box: Box, colour: Colour, radius: float = 0.25) -> None:
        """Fill a rectangle whose corners have `radius` times its shorter side."""
        left, top, right, bottom = pixels = self._pixels(box)
        self.canvas.rounded_rectangle(pixels, int(radius * min(right - left, bottom - top)), self._lit(colour))

    def ellipse(self, box: Box, colour: Colour) -> None:
        """Fill an ellipse."""
        self.canvas.ellipse(self._pixels(box), self._lit(colour))

    def disc(self, x: float, y: float, radius: float, colour: Colour) -> None:
        """Fill a circle whose radius is a fraction of the frame's height."""
        across = radius / self.aspect
        self.ellipse((x - across, y - radius, x + across, y + radius), colour)

    def polygon(self, points: list[tuple[float, float]], colour: Colour) -> None:
        """Fill a polygon."""
        self.canvas.polygon([self._point(x, y) for x, y in points], self._lit(colour))

    def line(self, points: list[tuple[float, float]], colour: Colour, thickness: float) -> None:
        """Join points with a line whose thickness is a fraction of the frame's height."""
        width = max(1, round(thickness * (self.frame[3] - self.frame[1])))
        self.canvas.line([self._point(x, y) for x, y in points], self._lit(colour), width)

    def _point(self, x: float, y: float) -> tuple[float, float]:
        left, top, right, bottom = self.frame
        return left + x * (right - left), top + y * (bottom - top)

    def _pixels(self, box: Box) -> tuple[int, int, int, int]:
        (x1, y1), (x2, y2) = self._point(box[0], box[1]), self._point(box[2], box[3])
        return int(min(x1, x2)), int(y1), int(max(x1, x2)), int(y2)

    def _lit(self, colour: Colour) -> Colour:
        light = self.light
        return colour[0] * light[0] // 255, colour[1] * light[1] // 255, colour[2] * light[2] // 255
