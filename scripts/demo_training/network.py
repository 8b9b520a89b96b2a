"""A detector with YOLOv8's structure, narrow enough for its weights to fit in 1 MB."""

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

SIZE = 192
STRIDES = (8, 16, 32)
BINS = 16
_NECK_WIDTH = 32


class Unit(nn.Module):
    """Convolution, batch normalisation and SiLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.norm(self.conv(x)))


class C2f(nn.Module):
    """Split the channels in two, refine one half, and merge all three."""

    def __init__(self, inputs: int, outputs: int, half: int = 16, residual: bool = False) -> None:
        super().__init__()
        self.half_width, self.residual = half, residual
        self.enter = Unit(inputs, 2 * half)
        self.refine = nn.Sequential(Unit(half, half, 3), Unit(half, half, 3))
        self.merge = Unit(3 * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept, passed = self.enter(x).split([self.half_width] * 2, 1)
        refined = passed + self.refine(passed) if self.residual else self.refine(passed)
        return self.merge(torch.cat([kept, passed, refined], 1))


class SPPF(nn.Module):
    """Three max pools in a row, which widen the view for few weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = Unit(width, width // 2)
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.merge = Unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        views = [self.enter(x)]
        for _ in range(3):
            views.append(self.pool(views[-1]))
        return self.merge(torch.cat(views, 1))


class Neck(nn.Module):
    """Pass features from the coarsest level to the finest, and back."""

    def __init__(self) -> None:
        super().__init__()
        width = _NECK_WIDTH
        self.enlarge = nn.Upsample(scale_factor=2, mode="nearest")
        self.down16, self.down8 = C2f(64 + 64, width), C2f(width + 32, width)
        self.shrink8, self.shrink16 = Unit(width, width, 3, 2), Unit(width, width, 3, 2)
        self.up16, self.up32 = C2f(2 * width, width), C2f(width + 64, width)

    def forward(self, at8: Tensor, at16: Tensor, at32: Tensor) -> list[Tensor]:
        at16 = self.down16(torch.cat([self.enlarge(at32), at16], 1))
        at8 = self.down8(torch.cat([self.enlarge(at16), at8], 1))
        at16 = self.up16(torch.cat([self.shrink8(at8), at16], 1))
        at32 = self.up32(torch.cat([self.shrink16(at16), at32], 1))
        return [at8, at16, at32]


class Branch(nn.ModuleList):
    """One half of the decoupled head: `outputs` logits for each anchor of each level, as [B, outputs, N]."""

    def __init__(self, width: int, outputs: int, bias: Tensor) -> None:
        super().__init__(
            nn.Sequential(Unit(_NECK_WIDTH, width, 3), Unit(width, width), nn.Conv2d(width, outputs, 1))
            for _ in STRIDES
        )
        self.outputs = outputs
        for level in self:
            level[-1].bias.data.copy_(bias)

    def forward(self, levels: list[Tensor]) -> Tensor:
        # int() makes the batch a constant of the export, as it is in the files that users bring.
        batch = int(levels[0].shape[0])
        return torch.cat(
            [layers(x).reshape(batch, self.outputs, -1) for layers, x in zip(self, levels, strict=True)], 2
        )


class Network(nn.Module):
    """Images [B, 3, SIZE, SIZE] to side logits [B, 4 * BINS, N] and class logits [B, C, N]."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(Unit(3, 16, 3, 2), Unit(16, 16, 3, 2))
        self.stage8 = nn.Sequential(Unit(16, 32, 3, 2), C2f(32, 32, residual=True))
        self.stage16 = nn.Sequential(Unit(32, 64, 3, 2), C2f(64, 64, half=32, residual=True))
        self.stage32 = nn.Sequential(Unit(64, 64, 3, 2), C2f(64, 64, residual=True), SPPF(64))
        self.neck = Neck()
        # The biases start at what is usual: sides a stride or two away, and no object.
        self.sides = Branch(32, 4 * BINS, bias=-0.7 * torch.arange(BINS).repeat(4))
        self.classes = Branch(16, classes, bias=torch.tensor(-5.0))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        at8 = self.stage8(self.stem(images))
        at16 = self.stage16(at8)
        levels = self.neck(at8, at16, self.stage32(at16))
        return self.sides(levels), self.classes(levels)

    def fold_norms(self) -> None:
        """Merge each batch normalisation into its convolution, which is how the exported file computes."""
        for unit in [module for module in self.eval().modules() if isinstance(module, Unit)]:
            unit.conv, unit.norm = fuse_conv_bn_eval(unit.conv, unit.norm), nn.Identity()


def anchor_grid() -> tuple[Tensor, Tensor]:
    """Every anchor's centre [N, 2] in pixels and its stride [N], in the order of the network's outputs."""
    cells = [(x, y, stride) for stride in STRIDES for y in range(SIZE // stride) for x in range(SIZE // stride)]
    grid = torch.tensor(cells, dtype=torch.float32)
    return (grid[:, :2] + 0.5) * grid[:, 2:], grid[:, 2]
