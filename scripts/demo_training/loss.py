"""Which anchors answer for which object, and how wrong their answers are."""

import torch
from torch import Tensor
from torch.nn import functional

from demo_training.network import BINS, STRIDES, anchor_grid

# The shorter sides, in pixels, that each stride answers for. They overlap, so that no object falls between two levels.
_SHORTER_SIDES = {8: (0, 24), 16: (14, 30), 32: (24, 1000)}
_CENTRE_RADIUS = 1.5  # in strides
_OVERLAP_WEIGHT = 4.0
_BINS_WEIGHT = 0.5
_CENTRES, _STRIDES = anchor_grid()


def detection_loss(side_logits: Tensor, class_logits: Tensor, boxes: Tensor, class_ids: Tensor) -> Tensor:
    """The loss of a batch whose true `boxes` [B, M, 4] are padded where `class_ids` [B, M] is -1."""
    image, anchor, owner = _assign(boxes, class_ids)
    truth, centres, strides = boxes[image, owner], _CENTRES[anchor], _STRIDES[anchor, None]
    logits = side_logits[image, :, anchor].reshape(-1, 4, BINS)
    distances = (logits.softmax(2) * torch.arange(BINS)).sum(2) * strides
    overlap = _iou(torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1), truth)
    true_distances = torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], 1) / strides

    # A score learns its own box's overlap, so that NMS keeps the tightest box.
    scores = torch.zeros_like(class_logits)
    scores[image, class_ids[image, owner], anchor] = overlap.detach()
    total = (
        functional.binary_cross_entropy_with_logits(class_logits, scores, reduction="sum")
        + _OVERLAP_WEIGHT * (1 - overlap).sum()
        + _BINS_WEIGHT * _distribution_focal_loss(logits, true_distances)
    )
    return total / max(len(anchor), 1)


def _assign(boxes: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Image, anchor and object indices of each anchor near an object's centre. The smaller object wins a dispute."""
    centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    offsets = (_CENTRES - centres[:, :, None]).abs()
    # A box thinner than the finest stride can lie between two columns of anchors.
    reach = torch.minimum(sizes.clamp(min=STRIDES[0])[:, :, None] / 2, _CENTRE_RADIUS * _STRIDES[:, None])
    claims = (offsets <= reach).all(3) & (class_ids >= 0)[..., None]
    shorter = sizes.amin(2, keepdim=True)
    for stride, (least, most) in _SHORTER_SIDES.items():
        claims &= (stride != _STRIDES) | ((shorter >= least) & (shorter <= most))
    area, owner = torch.where(claims, sizes.prod(2, keepdim=True), torch.inf).min(1)
    image, anchor = area.isfinite().nonzero(as_tuple=True)
    return image, anchor, owner[image, anchor]


def _iou(a: Tensor, b: Tensor) -> Tensor:
    shared = (torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])).clamp(min=0).prod(1)
    return shared / ((a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - shared)


def _distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross entropy against the two bins around each true distance, averaged over sides and summed over anchors."""
    shares = (1 - (distances.clamp(0, BINS - 1)[..., None] - torch.arange(BINS)).abs()).clamp(min=0)
    return -(shares * logits.log_softmax(2)).sum() / 4
