"""Rewrites an inspected model into the fast graph, and proves on sample images that it says the same."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from detection.errors import InvalidError
from detection.results import Floats
from detection.spec import ModelSpec
from engines.graph.batching import BATCH, batch_of, padded, rebatched
from engines.graph.cutting import cut_head
from engines.graph.editing import copy_of, set_outputs, with_shapes
from engines.graph.inspection import Inspection
from engines.graph.opsets import OPSET, opset_of
from engines.graph.proofs import agree, noise_images, run_in_batches
from engines.graph.splitting import split_convolutions
from engines.graph.tail import find_tail

PROOF_IMAGES = 3


@dataclass(frozen=True, slots=True)
class Rewritten:
    """An FP32 graph of a fixed height and width, sorted and folded, with unique node names and every shape."""

    graph: onnx.ModelProto
    spec: ModelSpec
    batchable: bool
    """The first axis takes any batch size. Otherwise it is 1."""
    notes: tuple[str, ...]


def rewrite(inspection: Inspection, samples: Floats | None = None) -> Rewritten:
    """Cuts the head, splits convolutions and frees the batch axis, keeping each step only if the results hold.

    `samples` are different letterboxed images, `[n, 3, height, width]`. Noise makes up for any that are missing.
    """
    plain, spec = inspection.plain, inspection.spec
    images = _proof_images(spec, samples)
    tail = find_tail(plain)
    convolutions = [name for grid in tail.grids for name in grid.channels]
    runs = run_in_batches(_ending_at(plain, [tail.output, *convolutions]), images, batch_of(plain))
    notes = []

    head = cut_head(tail, spec.head, runs)
    if head is None:
        notes.append(
            "The head's box arithmetic is not a known one, so it stays in the graph, which is a little slower."
        )
    graph = _ending_at(plain, convolutions) if head else plain
    head = head or spec.head
    if not inspection.quantized:
        graph = split_convolutions(graph)
    if opset_of(graph) > OPSET:
        notes.append(f"The model needs opset {opset_of(graph)}. For TensorRT 8.6, export it with opset={OPSET}.")

    def proven(make: Callable[[], onnx.ModelProto], *batches: int) -> onnx.ModelProto | None:
        try:
            candidate = make()
            results = (run_in_batches(candidate, images[: max(batch, 2)], batch) for batch in batches)
            return candidate if all(agree(found, head, runs[: len(found)], spec.head) for found in results) else None
        except MemoryError:
            raise
        except Exception:  # A graph that resists fails in shape inference or at run time, with any type of error.
            return None

    cut_spec = spec.model_copy(update={"head": head})
    if batched := proven(lambda: rebatched(graph, BATCH), len(images), 1):
        return Rewritten(batched, cut_spec, True, tuple(notes))
    notes.append("The graph cannot be made to give a batch the answers of single runs, so it runs one image at a time.")
    single = proven(lambda: graph if batch_of(graph) == 1 else rebatched(graph, 1), 1)
    if single is None and (single := proven(lambda: padded(graph), 1)):
        notes.append(f"Each image fills a whole batch of {batch_of(graph)}. Export with batch=1 for more speed.")
    if single is None:
        raise InvalidError(
            "The model's answer for an image changes from run to run. Export it in eval mode, at batch=1."
        )
    return Rewritten(single, cut_spec, False, tuple(notes))


def _proof_images(spec: ModelSpec, samples: Floats | None) -> Floats:
    """The last is always noise, so that the images differ whatever was given."""
    noise = noise_images(PROOF_IMAGES, spec.height, spec.width) * np.float32(255 * spec.preprocessing.scale)
    if samples is None:
        return noise
    return np.concatenate([samples[: PROOF_IMAGES - 1], noise], dtype=np.float32)[:PROOF_IMAGES]


def _ending_at(plain: onnx.ModelProto, outputs: list[str]) -> onnx.ModelProto:
    model = copy_of(plain)
    set_outputs(model, outputs)
    return with_shapes(model)
