"""`trtserve.load`: a stored engine in this process."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from trtserve.detection.cores import usable_cores
from trtserve.detection.errors import ConflictError, InvalidError, TrtserveError
from trtserve.detection.image.sources import Source
from trtserve.detection.results import Options
from trtserve.engines.pipeline.plans import load_engine
from trtserve.engines.report import read_report
from trtserve.engines.runtime.backends import ask_for_work_queues, open_backend, select_backend
from trtserve.engines.runtime.local import LocalDetector
from trtserve.engines.runtime.protocol import Backend, BackendChoice
from trtserve.sdk.call import BlockingDetector, Call, Outcome
from trtserve.sdk.errors import require_pass
from trtserve.sdk.images import source_of
from trtserve.sdk.opening import StrPath, backend_choice, open_store, stored_model
from trtserve.sdk.result import Result
from trtserve.service.ipc.wire import ServedModel
from trtserve.service.worker.query import DetectQuery, options_for

_MOST_DECODERS = 16


def load(
    name: str,
    *,
    store: StrPath | None = None,
    backend: BackendChoice | None = None,
    lanes: int | None = None,
    allow_rejected: bool = False,
) -> "LoadedModel":
    """Loads a model's active engine with the model's thresholds, or the engine of this id.

    `lanes` batches run at once, each with its own GPU memory. By default there are as many as in a server.
    """
    if lanes is not None and lanes < 1:
        raise InvalidError(f"lanes must be 1 or more, not {lanes}.")
    opened = open_store(store)
    manifest, model = stored_model(opened, name)
    if not manifest.verdict.passed and not allow_rejected:
        require_pass(read_report(opened, manifest.id))
    ask_for_work_queues(lanes)
    selection = select_backend(backend_choice(backend))
    with ExitStack() as resources:
        device = resources.enter_context(closing(open_backend(selection.name, lanes=lanes)))
        engine = resources.enter_context(closing(load_engine(opened, device, manifest)))
        detector = LocalDetector(engine, manifest.spec, device.decodes_jpeg)
        return LoadedModel(model, device, detector, resources.pop_all())


class LoadedModel(BlockingDetector):
    """What `load` gives. Threads may share it. It keeps the engine and thresholds that it was loaded with."""

    def __init__(self, model: ServedModel, backend: Backend, detector: LocalDetector, resources: ExitStack) -> None:
        self.name, self.engine, self.backend = model.name, model.engine, backend.name
        self.gpu = 0 if backend.name == "tensorrt" else None
        self.task = model.spec.task
        self.labels = model.spec.labels
        """The model's class names, by id."""
        self._model, self._detector = model, detector
        self._threads = max(backend.lanes, min(usable_cores(), _MOST_DECODERS))
        self._guard = _Guard(resources)
        weakref.finalize(self, self._guard.close)

    def close(self) -> None:
        """Waits for the calls under way, and frees the engine."""
        self._guard.close()

    def default_conf(self) -> float:
        return self._model.defaults.conf

    def _run(self, call: Call) -> list[Outcome]:
        options = options_for(DetectQuery(**call.query), self._model)
        run = partial(self._run_batch, call, options)
        starts = range(0, len(call.images), self._detector.engine.max_batch)
        with self._guard.in_use():
            if len(starts) <= 1:
                return run(0)
            with ThreadPoolExecutor(self._threads, "detect") as pool:
                return [outcome for batch in pool.map(run, starts) for outcome in batch]

    def _run_batch(self, call: Call, options: Options, start: int) -> list[Outcome]:
        images = call.images[start : start + self._detector.engine.max_batch]
        outcomes = self._outcomes([_source_or_error(image, call.bgr) for image in images], options)
        return [call.checked(index, outcome) for index, outcome in enumerate(outcomes, start)]

    def _outcomes(self, sources: Sequence[Source | TrtserveError], options: Options) -> Iterator[Outcome]:
        results = self._detector.each([each for each in sources if not isinstance(each, TrtserveError)], options)
        for source in sources:
            if isinstance(source, TrtserveError):
                yield source
            elif isinstance(found := next(results), TrtserveError):
                yield found
            else:
                yield Result.from_engine(found, self.labels, self.engine, source)


class _Guard:
    """Frees an engine only once no call is running on it."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self._changed = threading.Condition()
        self._calls = 0
        self._closed = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise ConflictError("This model is closed. Use it inside its `with` block, or load it again.")
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._calls)
            self._resources.close()


def _source_or_error(image: object, bgr: bool) -> Source | TrtserveError:
    try:
        return source_of(image, bgr)
    except TrtserveError as error:
        return error
