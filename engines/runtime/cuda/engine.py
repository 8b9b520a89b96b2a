"""Runs batches through the GPU. A lane decodes one, letterboxes it, and launches a graph of the engine and NMS."""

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
from trtserve.engines.runtime.cuda.pool import POOL_BYTES
from trtserve.engines.runtime.cuda.replica import Replica
from trtserve.engines.runtime.cuda.tensors import DeviceTensor
from trtserve.engines.runtime.cuda.workspaces import Workspace
from trtserve.engines.runtime.ladder import batch_ladder as batch_ladder
from trtserve.engines.runtime.memory import MemoryBudget
from trtserve.engines.runtime.protocol import BatchResult, StageSeconds

_SLEEP_FROM_BATCH = 4
"""Waking a thread costs tens of microseconds, so a small batch spins instead; a large one leaves the core to others."""

_Fill = Callable[[ModelSpec, DeviceTensor], None]


class Lane:
    """What one batch in flight needs, whichever engine it is for."""

    def __init__(
        self,
        resources: ExitStack,
        index: int,
        architecture: int,
        nvjpeg: JpegEngines | None,
        cuda_jpeg: bool = False,
        pool_bytes: int = POOL_BYTES,
    ) -> None:
        self.index = index
        self.stream = device.new_stream()
        self.letterbox = GpuLetterbox(resources, architecture, self.stream, nvjpeg, cuda_jpeg, pool_bytes)
        self.prepared = device.Event(resources)
        self.finished = device.Event(resources)
        self.finished_asleep = device.Event(resources, sleeps=True)


class GpuEngine:
    """All its memory is allocated here, once. Each lane's replica has its own workspace, or shares one if it must."""

    def __init__(
        self,
        gpu: device.Device,
        lanes: LifoQueue[Lane],
        plan: bytes,
        spec: ModelSpec,
        workspaces: Sequence[Workspace] = (),
    ) -> None:
        """Without `workspaces`, as release 0.1 calls it, it makes its own."""
        self._gpu = gpu
        self._lanes = lanes
        self._spec = spec
        self._replicas: list[Replica] = []
        with gpu.current(), ExitStack() as resources:
            self._stream = device.new_stream()
            budget = MemoryBudget(None, device.free_bytes)
            used: list[Workspace] = []
            for index, own in enumerate(workspaces or [Workspace(resources, budget) for _ in range(lanes.maxsize)]):
                if not used or self._has_room_for(own):
                    used.append(own)
                workspace = used[index % len(used)]
                self._replicas.append(Replica(resources, gpu.architecture, plan, spec, self._stream, workspace))
            self._resources = resources.pop_all()
        self.max_batch: int = self._replicas[0].context.max_batch
        self.replicas = len(self._replicas)

    def detect(self, pictures: Sequence[Picture], options: Sequence[Options]) -> BatchResult:
        with self._free_lane() as (lane, replica):
            return self._detect(lane, replica, pictures, options)

    def detect_on(self, replica: int, pictures: Sequence[Picture], options: Sequence[Options]) -> BatchResult:
        """A graph launches on any stream, so this need not wait for the replica's own lane."""
        with self._free_lane(replica) as (lane, borrowed):
            return self._detect(lane, borrowed, pictures, options)

    def detect_tiles(self, picture: Picture, tiles: Sequence[Tile], options: Options) -> BatchResult | None:
        with self._free_lane() as (lane, replica):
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
                inferred = self._infer(lane, replica, fill, placements, [options] * len(batch))
                results += inferred.results
                seconds += inferred.seconds
            return BatchResult(results, seconds)

    def close(self) -> None:
        with self._gpu.current():
            self._resources.close()
            self._replicas = []
            self._stream = None

    def _has_room_for(self, workspace: Workspace) -> bool:
        """The other replicas must still fit, and so must a second engine of this size, as a swap needs."""
        first = self._replicas[0]
        size = first.context.workspace_bytes
        replicas = 2 * self._lanes.maxsize - len(self._replicas)
        return workspace.holds(size) or size + replicas * first.own_bytes <= workspace.budget.room()

    @contextmanager
    def _free_lane(self, index: int | None = None) -> Iterator[tuple[Lane, Replica]]:
        lane = self._lanes.get()
        try:
            replica = self._replicas[lane.index if index is None else index]
            with replica.in_use, self._gpu.current():
                yield lane, replica
        finally:
            self._lanes.put(lane)

    def _detect(
        self, lane: Lane, replica: Replica, pictures: Sequence[Picture], options: Sequence[Options]
    ) -> BatchResult:
        if not 1 <= len(pictures) <= self.max_batch:
            raise ValueError(f"A batch holds 1 to {self.max_batch} pictures, not {len(pictures)}.")
        letterbox = lane.letterbox
        placements = [place(picture.width, picture.height, self._spec) for picture in pictures]
        letterbox.decode(pictures, placements)
        inferred = self._infer(lane, replica, partial(letterbox.fill, pictures, placements), placements, options)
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
            second = self._detect(lane, replica, list(again.values()), [options[index] for index in again])
            seconds += second.seconds
            for index, result in zip(again, second.results, strict=True):
                results[index] = result
        return BatchResult(results, seconds, len(again))

    def _infer(
        self, lane: Lane, replica: Replica, fill: _Fill, placements: Sequence[Placement], options: Sequence[Options]
    ) -> BatchResult:
        stream = lane.stream.handle
        finished = lane.finished_asleep if len(placements) >= _SLEEP_FROM_BATCH else lane.finished
        replica.nms.ask(options, placements, lane.stream)
        with ExitStack() as turn:
            turn.enter_context(replica.workspace.turn(stream))
            fill(self._spec, replica.context.input)
            lane.prepared.record(stream)
            replica.graph_for(len(placements)).launch(stream)
            finished.record(stream)
            # Shapes that overflow their pool are made again from the engine's outputs. Boxes need those no more.
            if self._spec.head.extra is None:
                turn.close()
            finished.wait()
            results = replica.nms.results(options, placements, lane.stream)
        preprocess = lane.prepared.seconds_since(lane.letterbox.filling)
        inference = replica.inferred.seconds_since(lane.prepared)
        return BatchResult(results, StageSeconds(0, preprocess, inference, finished.seconds_since(replica.inferred)))
