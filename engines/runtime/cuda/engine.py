"""Runs batches through the GPU. A lane decodes one, and then takes a workspace for the letterbox, engine and NMS."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from queue import LifoQueue
from time import perf_counter

from trtserve.detection.errors import TrtserveError
from trtserve.detection.image.letterbox import Placement, place
from trtserve.detection.image.pictures import Picture, picture_from_pixels
from trtserve.detection.results import Detections, Options
from trtserve.detection.slicing.tiles import Tile
from trtserve.detection.spec import ModelSpec
from trtserve.engines.runtime.cuda import device
from trtserve.engines.runtime.cuda.letterbox import GpuLetterbox
from trtserve.engines.runtime.cuda.nvjpeg import JpegEngines
from trtserve.engines.runtime.cuda.replica import Replica
from trtserve.engines.runtime.cuda.tensors import DeviceTensor
from trtserve.engines.runtime.cuda.workspaces import Workspaces
from trtserve.engines.runtime.ladder import batch_ladder as batch_ladder
from trtserve.engines.runtime.protocol import BatchResult, StageSeconds

_SLEEP_FROM_BATCH = 4
"""Waking a thread costs tens of microseconds, so a small batch spins instead; a large one leaves the core to others."""

_Fill = Callable[[ModelSpec, DeviceTensor], None]


class Lane:
    """What one batch in flight needs, whichever engine it is for."""

    def __init__(
        self, resources: ExitStack, index: int, architecture: int, nvjpeg: JpegEngines | None, cuda_jpeg: bool = False
    ) -> None:
        self.index = index
        self.stream = device.new_stream()
        self.letterbox = GpuLetterbox(resources, architecture, self.stream, nvjpeg, cuda_jpeg)
        self.prepared = device.Event(resources)
        self.finished = device.Event(resources)
        self.finished_asleep = device.Event(resources, sleeps=True)


class GpuEngine:
    """All its memory is allocated here, once. It has a replica for each workspace, or for as many as fit."""

    def __init__(
        self,
        gpu: device.Device,
        lanes: LifoQueue[Lane],
        plan: bytes,
        spec: ModelSpec,
        workspaces: Workspaces | None = None,
    ) -> None:
        self._gpu = gpu
        self._lanes = lanes
        self._spec = spec
        self._workspaces = workspaces = workspaces or Workspaces(lanes.maxsize)
        self._replicas: list[Replica] = []
        with gpu.current(), ExitStack() as resources:
            self._stream = device.new_stream()
            for index in range(workspaces.count):
                if index and not self._has_room_for(index):
                    break
                self._replicas.append(Replica(resources, gpu.architecture, plan, spec, self._stream, workspaces, index))
            self._resources = resources.pop_all()
        self.max_batch: int = self._replicas[0].context.max_batch
        self.replicas = len(self._replicas)

    def detect(self, pictures: Sequence[Picture], options: Sequence[Options]) -> BatchResult:
        with self._free_lane() as lane:
            return self._detect(lane, range(self.replicas), pictures, options)

    def detect_on(self, replica: int, pictures: Sequence[Picture], options: Sequence[Options]) -> BatchResult:
        with self._free_lane() as lane:
            return self._detect(lane, [replica], pictures, options)

    def detect_tiles(self, picture: Picture, tiles: Sequence[Tile], options: Options) -> BatchResult | None:
        with self._free_lane() as lane:
            letterbox = lane.letterbox
            letterbox.decode([picture], [Placement(picture.width, picture.height, 0, 0, picture.width, picture.height)])
            letterbox.decoded.wait()
            if letterbox.undecoded():
                return None
            results: list[Detections | TrtserveError] = []
            seconds = StageSeconds(letterbox.decoded.seconds_since(letterbox.started), 0, 0, 0)
            for start in range(0, len(tiles), self.max_batch):
                batch = tiles[start : start + self.max_batch]
                placements = [place(tile.right - tile.left, tile.bottom - tile.top, self._spec) for tile in batch]
                fill = partial(letterbox.fill_tiles, picture, batch, placements)
                inferred = self._infer(lane, range(self.replicas), fill, placements, [options] * len(batch))
                results += inferred.results
                seconds += inferred.seconds
            return BatchResult(results, seconds)

    def close(self) -> None:
        with self._gpu.current():
            self._resources.close()
            self._replicas = []
            self._stream = None

    def _has_room_for(self, index: int) -> bool:
        """A workspace is added only if that leaves room to load a second engine of this size, as a swap does."""
        first = self._replicas[0]
        needed = first.own_bytes
        if not self._workspaces.holds(index, first.context.workspace_bytes):
            needed += first.context.workspace_bytes + (index + 1) * first.own_bytes
        return needed <= self._workspaces.budget.room()

    @contextmanager
    def _free_lane(self) -> Iterator[Lane]:
        lane = self._lanes.get()
        try:
            with self._gpu.current():
                yield lane
        finally:
            self._lanes.put(lane)

    def _detect(
        self, lane: Lane, replicas: Sequence[int], pictures: Sequence[Picture], options: Sequence[Options]
    ) -> BatchResult:
        if not 1 <= len(pictures) <= self.max_batch:
            raise ValueError(f"A batch holds 1 to {self.max_batch} pictures, not {len(pictures)}.")
        letterbox = lane.letterbox
        placements = [place(picture.width, picture.height, self._spec) for picture in pictures]
        letterbox.decode(pictures, placements)
        if self._lanes.maxsize - self._lanes.qsize() > len(replicas):
            # Another lane can use the workspace until this one's pictures are ready.
            letterbox.decoded.wait()
        inferred = self._infer(lane, replicas, partial(letterbox.fill, pictures, placements), placements, options)
        results = inferred.results
        decoding = letterbox.decoded.seconds_since(letterbox.started)
        # The wait for a workspace counts as the engine's time.
        waited = letterbox.filling.seconds_since(letterbox.decoded)
        seconds = replace(inferred.seconds, decode=decoding, inference=waited + inferred.seconds.inference)
        doubted = letterbox.undecoded()
        if not doubted:
            return BatchResult(results, seconds)

        # The CPU's decoder has the last word on a JPEG that the GPU may not have read whole.
        again: dict[int, Picture] = {}
        started = perf_counter()
        for index in doubted:
            try:
                again[index] = picture_from_pixels(pictures[index].pixels(), self._spec)
            except TrtserveError as error:
                results[index] = error
        seconds += StageSeconds(perf_counter() - started, 0, 0, 0)
        if again:
            second = self._detect(lane, replicas, list(again.values()), [options[index] for index in again])
            seconds += second.seconds
            for index, result in zip(again, second.results, strict=True):
                results[index] = result
        return BatchResult(results, seconds, len(again))

    def _infer(
        self,
        lane: Lane,
        replicas: Sequence[int],
        fill: _Fill,
        placements: Sequence[Placement],
        options: Sequence[Options],
    ) -> BatchResult:
        stream = lane.stream.handle
        finished = lane.finished_asleep if len(placements) >= _SLEEP_FROM_BATCH else lane.finished
        with self._workspaces.taken(replicas) as index:
            replica = self._replicas[index]
            fill(self._spec, replica.context.input)
            replica.nms.ask(options, placements, lane.stream)
            lane.prepared.record(stream)
            replica.graph_for(len(placements)).launch(stream)
            finished.record(stream)
            finished.wait()
            results = replica.nms.results(options, placements, lane.stream)
            inference = replica.inferred.seconds_since(lane.prepared)
            nms = finished.seconds_since(replica.inferred)
        return BatchResult(
            results, StageSeconds(0, lane.prepared.seconds_since(lane.letterbox.filling), inference, nms)
        )
