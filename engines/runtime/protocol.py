"""What every back end offers. Importing this loads neither TensorRT nor ONNX Runtime."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from numpy.typing import NDArray

from trtserve.detection.errors import TrtserveError
from trtserve.detection.image.pictures import Picture
from trtserve.detection.results import Detections, Floats, Options
from trtserve.detection.slicing.tiles import Tile
from trtserve.detection.spec import ModelSpec
from trtserve.engines.trt.concessions import NO_CONCESSIONS, Concessions
from trtserve.engines.trt.fusion import Fusion

if TYPE_CHECKING:
    import onnx

BackendName = Literal["tensorrt", "cpu"]
BackendChoice = Literal["auto", "tensorrt", "cpu"]
Precision = Literal["fp32", "fp16", "int8"]

Progress = Callable[[float], None]
"""Told the fraction done, from 0 to 1."""


class DeviceError(TrtserveError):
    """The GPU failed. Its context may be lost, so the process that sees this should exit."""

    status = 503


@dataclass(frozen=True, slots=True)
class PlanOptions:
    precision: Precision
    max_batch: int = 32
    optimization_level: int = 1
    timing_cache: Path | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    """A compiled graph: a plain TensorRT file, or for the CPU the ONNX itself."""

    data: bytes
    fusion: Fusion | None = None
    concessions: Concessions = NO_CONCESSIONS


@dataclass(frozen=True, slots=True)
class StageSeconds:
    """How long a whole batch spent in each stage. On a GPU these come from CUDA events."""

    decode: float
    preprocess: float
    inference: float
    nms: float

    def __add__(self, other: "StageSeconds") -> "StageSeconds":
        return StageSeconds(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True, slots=True)
class BatchResult:
    results: list[Detections | TrtserveError]
    """In the order of the pictures. One that cannot be decoded has its error here, and harms no other."""
    seconds: StageSeconds
    cpu_decoded: int = 0
    """JPEGs that the hardware decoder refused or may have misread, which were then decoded on the CPU."""


class Engine(Protocol):
    """A loaded, warm plan."""

    max_batch: int

    def detect(self, pictures: Sequence[Picture], options: Sequence[Options]) -> BatchResult:
        """Runs 1 to `max_batch` pictures, each with its own options. Keeps no reference to their data.

        Blocks until done. As many threads as the back end has `lanes` make progress at once, over all its engines.
        """

    def close(self) -> None:
        """Frees the engine. No `detect` may be running on it."""


@runtime_checkable
class ReplicatedEngine(Engine, Protocol):
    """An engine with a copy of its graphs for each lane. `detect` takes whichever is free, so a check names each."""

    replicas: int

    def detect_on(self, replica: int, pictures: Sequence[Picture], options: Sequence[Options]) -> BatchResult:
        """Like `detect`, through the graphs of one replica, from 0 to `replicas` - 1."""


@runtime_checkable
class SlicingEngine(Engine, Protocol):
    """An engine that cuts tiles on its device."""

    def detect_tiles(self, picture: Picture, tiles: Sequence[Tile], options: Options) -> BatchResult | None:
        """Decodes once, and gives a result for each tile in its own pixels. None leaves the JPEG to the CPU."""


class Backend(Protocol):
    """One device. Any thread may call it, and `load` may run while other engines serve."""

    name: BackendName
    description: str
    """For people: the card and library versions."""
    target: str
    """A plan loads only where this is the same as where it was compiled."""
    lanes: int
    """How many batches should be in flight."""
    decodes_jpeg: bool
    """Pictures should be made with `keep_jpeg`."""

    def compile(self, graph: "onnx.ModelProto", spec: ModelSpec, options: PlanOptions, progress: Progress) -> Plan:
        """Compiles an FP32 graph, which for int8 holds Q/DQ nodes. Its batch axis is dynamic, or else 1."""

    def load(self, plan: bytes, spec: ModelSpec) -> Engine: ...

    def map_files(self, descriptor: int) -> memoryview:
        """Maps the whole of a shared memory file. Pictures whose data are slices of it are the quickest to run."""

    def trace(
        self, graph: "onnx.ModelProto", precision: Precision, inputs: Iterable[Floats]
    ) -> Iterator[dict[str, NDArray[Any]]]:
        """Yields all the graph's outputs for each `[1, 3, height, width]` input, as this device computes them."""

    def close(self) -> None: ...
