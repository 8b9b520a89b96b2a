"""One GPU: its context, and the memory, streams, events and graphs that live in it.

PyCUDA holds the context, memory and kernels. It has no graphs or stream priorities, so those use cuda-bindings.
"""

import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import pycuda.driver as pycuda
from cuda.bindings import driver
from numpy.typing import NDArray

from trtserve.engines.runtime.protocol import DeviceError

_capturing = threading.Lock()


class Device:
    """Uses the primary context, which TensorRT and nvJPEG share."""

    def __init__(self, index: int) -> None:
        try:
            pycuda.init()
            card = pycuda.Device(index)
            self._context = card.retain_primary_context()
        except pycuda.Error as error:
            raise DeviceError(f"GPU {index} cannot be opened: {error}. Run `trtserve doctor`.") from error
        self._index = index
        self.name: str = card.name()
        major, minor = card.compute_capability()
        self.architecture: int = 10 * major + minor
        same_address = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        self.reads_host_addresses = bool(checked(driver.cuDeviceGetAttribute(same_address, index)))
        """Kernels reach memory that was pinned after it was allocated by the host's own address."""

    def sleep_while_waiting(self) -> None:
        """By default each thread that waits for the card spins, and a process of cameras has many."""
        checked(driver.cuDevicePrimaryCtxSetFlags(self._index, int(driver.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC)))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Lets this thread use the GPU. Everything else in this module needs that."""
        try:
            self._context.push()
            try:
                yield
            finally:
                pycuda.Context.pop()
        except pycuda.MemoryError as error:
            raise DeviceError(f"The GPU is out of memory ({error}). Lower --max-batch, or use fewer lanes.") from error
        except pycuda.Error as error:
            raise DeviceError(f"CUDA failed: {error}") from error


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call."""
    if result[0]:
        raise DeviceError(f"CUDA failed with {result[0].name}.")
    return result[-1]


@cache
def _brief_calls() -> ctypes.PyDLL:
    """Driver calls that return in microseconds, made without letting go of the GIL.

    cuda-bindings lets go for each, and a lane then waits far longer than the call took to get it back from the others.
    """
    library = ctypes.PyDLL("libcuda.so.1")
    pointer = ctypes.c_void_p
    library.cuEventRecord.argtypes = [pointer, pointer]
    library.cuEventQuery.argtypes = [pointer]
    library.cuEventElapsedTime.argtypes = [pointer, pointer, pointer]
    library.cuStreamWaitEvent.argtypes = [pointer, pointer, ctypes.c_uint]
    library.cuMemcpyHtoDAsync_v2.argtypes = [pointer, pointer, ctypes.c_size_t, pointer]
    return library


def _check(status: int) -> None:
    if status:
        checked((driver.CUresult(status),))


class Event:
    """A moment in a stream. Waiting spins, which is quickest, unless it `sleeps`."""

    def __init__(self, resources: ExitStack, sleeps: bool = False) -> None:
        self._handle = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC if sleeps else 0))
        self._address = int(self._handle)
        resources.callback(driver.cuEventDestroy, self._handle)

    def record(self, stream: int) -> None:
        _check(_brief_calls().cuEventRecord(self._address, stream))

    def record_in_graph(self, stream: int) -> None:
        """While capturing: each launch of the graph then records the event."""
        external = driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        checked(driver.cuEventRecordWithFlags(self._handle, stream, external))

    def hold(self, stream: int) -> None:
        """Makes a stream's later work wait for this event."""
        _check(_brief_calls().cuStreamWaitEvent(stream, self._address, 0))

    def wait(self) -> None:
        if _brief_calls().cuEventQuery(self._address):
            checked(driver.cuEventSynchronize(self._handle))

    def seconds_since(self, earlier: "Event") -> float:
        milliseconds = ctypes.c_float()
        _check(_brief_calls().cuEventElapsedTime(ctypes.byref(milliseconds), earlier._address, self._address))
        return milliseconds.value / 1000


class Graph:
    """The work that `enqueue` puts on a stream, ready to launch as one."""

    def __init__(self, resources: ExitStack, stream: int, enqueue: Callable[[], None]) -> None:
        # Other threads go on serving while this one captures.
        only_this_thread = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with _no_collections():
            checked(driver.cuStreamBeginCapture(stream, only_this_thread))
            try:
                enqueue()
            finally:
                captured = driver.cuStreamEndCapture(stream)
        graph = checked(captured)
        try:
            self._handle = checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        resources.callback(driver.cuGraphExecDestroy, self._handle)

    def launch(self, stream: int) -> None:
        checked(driver.cuGraphLaunch(self._handle, stream))


@contextmanager
def _no_collections() -> Iterator[None]:
    """A collection may free what a closed engine left behind, and freeing anything of CUDA's ruins a capture."""
    with _capturing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def new_stream() -> Any:
    """A PyCUDA stream that never waits for the default stream."""
    return pycuda.Stream(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))


def urgent_stream(resources: ExitStack) -> int:
    """A stream whose kernels go ahead of those that other streams have waiting."""
    highest = checked(driver.cuCtxGetStreamPriorityRange())
    stream = checked(driver.cuStreamCreateWithPriority(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), highest))
    resources.callback(driver.cuStreamDestroy, stream)
    return int(stream)


def device_memory(resources: ExitStack, size: int, stream: Any) -> int:
    """The address of `size` bytes, which `stream` sets to zero."""
    memory = pycuda.mem_alloc(size)
    resources.callback(memory.free)
    clear(int(memory), size, stream)
    return int(memory)


def free_bytes() -> int:
    return int(pycuda.mem_get_info()[0])


def clear(address: int, size: int, stream: Any) -> None:
    pycuda.memset_d8_async(address, 0, size, stream)


def pinned_memory(resources: ExitStack, size: int) -> tuple[NDArray[np.uint8], int]:
    """Zeroed host memory, and the address at which kernels reach it."""
    array = pycuda.pagelocked_zeros(size, np.uint8, mem_flags=pycuda.host_alloc_flags.DEVICEMAP)
    resources.callback(array.base.free)
    return array, int(array.base.get_device_pointer())


def upload(address: int, data: Any, stream: Any) -> None:
    """Copies a contiguous buffer to the GPU. Pinned data must stay unchanged until the stream gets there."""
    pycuda.memcpy_htod_async(address, data, stream)


def upload_pinned(address: int, array: NDArray[np.uint8], stream: Any) -> None:
    """`upload` for an array from `pinned_memory`, which never waits."""
    _check(_brief_calls().cuMemcpyHtoDAsync_v2(address, array.ctypes.data, array.nbytes, stream.handle))


def download(array: NDArray[Any], address: int, stream: Any) -> None:
    """Fills an array from the GPU, once the stream's earlier work is done."""
    stream.synchronize()
    pycuda.memcpy_dtoh(array, address)


def download_rows(rows: NDArray[np.uint8], address: int, pitch: int) -> None:
    """Fills a matrix from rows that are `pitch` bytes apart, and that no stream is still writing."""
    copy = pycuda.Memcpy2D()
    copy.set_src_device(address)
    copy.set_dst_host(rows)
    copy.src_pitch = pitch
    copy.height, copy.width_in_bytes = rows.shape
    copy.dst_pitch = copy.width_in_bytes
    copy(aligned=False)


def kernels(cubin: bytes, signatures: dict[str, str]) -> list[Any]:
    """The named kernels of a module, prepared with their `struct` argument formats."""
    module = pycuda.module_from_buffer(cubin)
    return [module.get_function(name).prepare(signature) for name, signature in signatures.items()]
