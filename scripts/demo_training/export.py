"""Write the network as an ONNX file with the input, output and metadata of a YOLOv8 export."""

import io
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from demo_training.network import BINS, SIZE, STRIDES, Network, anchor_grid


class _Decoded(nn.Module):
    """One image to [1, 4 + C, N]: each anchor's centre and size in pixels, then its scores."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model = network
        self.dfl = nn.Conv2d(BINS, 1, 1, bias=False)
        self.dfl.weight.data.copy_(torch.arange(BINS).reshape(1, BINS, 1, 1))
        centres, strides = anchor_grid()
        self.cells, self.strides = (centres.T / strides)[None].contiguous(), strides[None].contiguous()

    def forward(self, images: Tensor) -> Tensor:
        side_logits, class_logits = self.model(images)
        shares = side_logits.reshape(1, 4, BINS, -1).transpose(1, 2).softmax(1)
        before, after = self.dfl(shares).reshape(1, 4, -1).split([2, 2], 1)
        top_left, bottom_right = self.cells - before, self.cells + after
        boxes = torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], 1)
        return torch.cat([boxes * self.strides, class_logits.sigmoid()], 1)


def export_onnx(network: Network, labels: tuple[str, ...], path: Path) -> None:
    """Save `network` at `path`, with batch normalisation folded into the convolutions."""
    exported = io.BytesIO()
    # The tracing exporter writes opset 17 directly, and names nodes after their modules.
    torch.onnx.export(
        _Decoded(network).eval(),
        (torch.zeros(1, 3, SIZE, SIZE),),
        exported,
        input_names=["images"],
        output_names=["output0"],
        opset_version=17,
        dynamo=False,
    )
    model = onnx.load_from_string(exported.getvalue())
    onnx.helper.strip_doc_string(model)
    metadata = {
        "description": "trtserve's demo detector, trained on synthetic street scenes only",
        "task": "detect",
        "stride": max(STRIDES),
        "imgsz": [SIZE, SIZE],
        "names": dict(enumerate(labels)),
    }
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, path)
