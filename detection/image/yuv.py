"""How a video frame's Y, Cb and Cr become RGB."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Colours(NamedTuple):
    """Each of red, green and blue is `gain * (Y - black)`, plus its shares of Cb - 128 and Cr - 128."""

    black: float
    gain: float
    red_cr: float
    green_cb: float
    green_cr: float
    blue_cb: float

    @classmethod
    def of(cls, red: float, blue: float, *, full_range: bool) -> Self:
        """From the shares of red and blue in luma, as ITU-T H.273 lists them."""
        black, gain, stretch = (0, 1.0, 1.0) if full_range else (16, 255 / 219, 255 / 224)
        green = 1 - red - blue
        red_cr = 2 * (1 - red) * stretch
        blue_cb = 2 * (1 - blue) * stretch
        return cls(black, gain, red_cr, -blue_cb * blue / green, -red_cr * red / green, blue_cb)

    def matrix(self) -> NDArray[np.float64]:
        """`3 x 4`, from Y, Cb, Cr and 1."""
        gain = self.gain
        weights = np.array([[gain, 0, self.red_cr], [gain, self.green_cb, self.green_cr], [gain, self.blue_cb, 0]])
        return np.column_stack([weights, -weights @ [self.black, 128, 128]])
