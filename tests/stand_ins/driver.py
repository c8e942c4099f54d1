"""The CUDA driver, beneath NVIDIA's real bindings. It holds its caller to the driver's documented rules.

It is as unforgiving as those rules allow. Work on a stream runs only when the stream is waited for, new
memory is full of NaN, and a freed address is handed out again at once.
"""

import bisect
import ctypes
import gc
import inspect
import itertools
import mmap
import threading
import traceback
from collections import Counter, defaultdict
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64
from dataclasses import dataclass, field

from cuda.bindings import driver as cu

from tests.stand_ins import libraries

NAME = "a stand-in for a GPU"
Status = cu.CUresult
_LEGACY_STREAM = int(cu.CU_STREAM_LEGACY)
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush")
_NAN_BYTE = 0xFF
_MEMORY = cu.CUmemorytype
_KERNEL_NODE = 1

Handle = Address = c_uint64


class Violation(AssertionError):
    """The caller broke a rule. On a GPU, the result would be an error or undefined."""


def require(condition, rule):
    if not condition:
        raise Violation(rule)


@dataclass
class Block:
    pages: mmap.mmap
    size: int
    is_live: bool = True
    is_pinned: bool = False


@dataclass
class Capture:
    is_relaxed: bool
    work: list = field(default_factory=list)
    is_valid: bool = True
    sources: list = field(default_factory=list)
    """The address that each copy reads."""


@dataclass
class Stream:
    work: list = field(default_factory=list)
    capture: Capture | None = None


class Driver:
    """Each method named `cu...` is the driver's function of that name. Its annotations are its C types."""

    def __init__(self):
        self.lock = threading.RLock()
        self._thread = threading.local()
        self._handles = itertools.count(16)
        self._blocks = {}
        self._starts = [0]
        self._freed = defaultdict(list)
        self._streams = {_LEGACY_STREAM: Stream()}
        self._graphs = {}
        self._nodes = {}
        self._modules = {}
        self._functions = {}
        self.foreign_streams = {}
        """By handle, what another stand-in does with the work for a stream of its own."""
        self._callbacks = {}
        self.reset()

    def reset(self, capability=(8, 9)):
        """SM89 is one that every target supports."""
        self.capability = capability
        self.violations = []
        self.calls = Counter()
        self.copied = Counter()
        """The bytes that have crossed, as `up` or `down`, and those of them that were `pageable`."""
        self.failures = {}
        """By a function's name, the status that it returns in place of working."""
        self._older = self._resources()

    def verify(self):
        """No rule was broken, and all that was created since `reset` has been released."""
        gc.collect()
        require(not self.violations, "\n".join(dict.fromkeys(self.violations)))
        leaked = Counter(kind for kind, _ in self._resources() - self._older)
        require(not leaked, f"leaked: {dict(leaked)}")

    def install(self):
        for name, method in inspect.getmembers(self, inspect.ismethod):
            if name.startswith("cu"):
                types = [each.annotation for each in inspect.signature(method).parameters.values()]
                self._callbacks[name.encode()] = ctypes.CFUNCTYPE(c_int, *types)(self._guarded(name, method))
        self._find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(self._address_of_function)
        pointer = ctypes.c_void_p.in_dll(libraries.loaded[libraries.CUDA], "stand_in_find")
        pointer.value = ctypes.cast(self._find, ctypes.c_void_p).value

    def _address_of_function(self, name):
        return ctypes.cast(self._callbacks.get(name), ctypes.c_void_p).value

    def _guarded(self, name, method):
        """No exception can cross the bindings, so it becomes a status and a note for `verify`."""

        def call(*arguments):
            with self.lock:
                self.calls[name] += 1
                try:
                    if not name.startswith(_NEED_NO_CONTEXT):
                        self.require_context()
                    return int(self.failures.get(name) or method(*arguments) or Status.CUDA_SUCCESS)
                except Exception as error:
                    detail = str(error) if isinstance(error, Violation) else traceback.format_exc()
                    self.violations.append(f"{name}: {detail}")
                    return int(Status.CUDA_ERROR_ILLEGAL_STATE)

        return call

    def _resources(self):
        with self.lock:
            return {
                *(("memory", address) for address, block in list(self._blocks.items()) if block.is_live),
                *(("stream", handle) for handle in list(self._streams)),
                *(("module", handle) for handle in list(self._modules)),
                *(("graph", handle) for handle in list(self._graphs)),
            }

    # For the other stand-ins.

    def require_context(self):
        require(getattr(self._thread, "contexts", 0), "no CUDA context is current in this thread")

    def allocate(self, size, is_pinned=False):
        with self.lock:
            if self._freed[size]:
                address = self._freed[size].pop()
                self._blocks[address].is_live = True
            else:
                pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
                address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
                self._blocks[address] = Block(pages, size)
                bisect.insort(self._starts, address)
            self._blocks[address].is_pinned = is_pinned
        ctypes.memset(address, _NAN_BYTE, size)
        return address

    def free(self, address):
        with self.lock:
            block = self._blocks.get(address)
            require(block and block.is_live, "this address is not that of a live allocation")
            block.is_live = False
            block.pages.madvise(mmap.MADV_DONTNEED)
            self._freed[block.size].append(address)

    def memory(self, address, size, what):
        """The bytes at a device address, which must lie within one live allocation."""
        start, block = self._block_at(address)
        require(block, f"{what} is not in device memory")
        require(block.is_live, f"{what} is used after it was freed")
        require(address + size <= start + block.size, f"{what} runs past the end of its allocation")
        return (ctypes.c_char * size).from_address(address)

    def is_on_device(self, address):
        block = self._block_at(address)[1]
        return block is not None and not block.is_pinned

    def count_copy(self, destination, source, size):
        goes_up = self.is_on_device(destination)
        if goes_up != self.is_on_device(source):
            self.copied["up" if goes_up else "down"] += size
            if not self._block_at(source if goes_up else destination)[1]:
                self.copied["pageable"] += size

    def _block_at(self, address):
        with self.lock:
            start = self._starts[bisect.bisect(self._starts, address) - 1]
        block = self._blocks.get(start)
        return start, block if block and address < start + block.size else None

    def stream(self, handle):
        require(handle in self._streams, "there is no such stream")
        return self._streams[handle]

    def enqueue(self, handle, work):
        if handle in self.foreign_streams:
            self.foreign_streams[handle](work)
            return
        stream = self.stream(handle)
        (stream.capture or stream).work.append(work)

    def catch_up(self, handle):
        """Runs the work that is pending. A device may do so at any time."""
        stream = self.stream(handle)
        pending, stream.work = stream.work, []
        for work in pending:
            work()

    # The driver's functions.

    def cuInit(self, flags: c_uint):
        pass

    def cuDeviceGet(self, device: POINTER(c_int), ordinal: c_int):
        device[0] = ordinal

    def cuDeviceGetName(self, name: Address, room: c_int, device: c_int):
        ctypes.memmove(name, NAME.encode() + b"\0", len(NAME) + 1)

    def cuDeviceGetAttribute(self, value: POINTER(c_int), attribute: c_int, device: c_int):
        part = cu.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        value[0] = self.capability[["MAJOR", "MINOR"].index(part)]

    def cuDevicePrimaryCtxRetain(self, context: POINTER(Handle), device: c_int):
        context[0] = next(self._handles)

    def cuCtxPushCurrent(self, context: Handle):
        self._thread.contexts = getattr(self._thread, "contexts", 0) + 1

    def cuCtxPopCurrent(self, context: POINTER(Handle)):
        self._thread.contexts -= 1

    def cuMemAlloc(self, address: POINTER(Address), size: c_size_t):
        require(size, "an allocation cannot be empty")
        self._require_no_strict_capture()
        address[0] = self.allocate(size)

    def cuMemFree(self, address: Address):
        self._require_no_strict_capture()
        self.free(address)

    def cuMemHostAlloc(self, address: POINTER(Address), size: c_size_t, flags: c_uint):
        self._require_no_strict_capture()
        address[0] = self.allocate(size, is_pinned=True)

    def cuMemFreeHost(self, address: Address):
        self.cuMemFree(address)

    def cuPointerGetAttribute(self, value: POINTER(c_uint), attribute: c_int, address: Address):
        require(attribute == cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, "it is not modelled")
        if not self._block_at(address)[1]:
            return Status.CUDA_ERROR_INVALID_VALUE
        value[0] = _MEMORY.CU_MEMORYTYPE_DEVICE if self.is_on_device(address) else _MEMORY.CU_MEMORYTYPE_HOST
        return None

    def cuModuleLoadData(self, module: POINTER(Handle), image: c_char_p):
        module[0] = next(self._handles)
        self._modules[module[0]] = image.decode()

    def cuModuleUnload(self, module: Handle):
        del self._modules[module]

    def cuModuleGetFunction(self, function: POINTER(Handle), module: Handle, name: c_char_p):
        require(f".entry {name.decode()}(" in self._modules[module], "the module has no such kernel")
        function[0] = next(self._handles)
        self._functions[function[0]] = module, name.decode()

    def cuLaunchKernel(
        self,
        function: Handle,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream: Handle,
        parameters: Address,
        extra: Address,
    ):
        from tests.stand_ins import sampler

        module, name = self._functions[function]
        sizes = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
        work = sampler.launch(self._modules[module], name, *sizes, parameters)

        def run():
            require(module in self._modules, "a kernel runs after its module was unloaded")
            work()

        self.enqueue(stream, run)

    def cuMemsetD8(self, address: Address, value: c_ubyte, size: c_size_t):
        self.enqueue(_LEGACY_STREAM, lambda: ctypes.memset(self.memory(address, size, "a fill"), value, size))

    def cuMemcpyHtoD(self, destination: Address, source: Address, size: c_size_t):
        """From pageable memory, it may return once the bytes are staged."""
        staged = ctypes.string_at(source, size)
        self.enqueue(
            _LEGACY_STREAM, lambda: ctypes.memmove(self.memory(destination, size, "an upload"), staged, size)
        )

    def cuMemcpy(self, destination: Address, source: Address, size: c_size_t):
        self.cuMemcpyAsync(destination, source, size, _LEGACY_STREAM)
        return self.cuStreamSynchronize(_LEGACY_STREAM)

    def cuMemcpyAsync(self, destination: Address, source: Address, size: c_size_t, stream: Handle):
        def copy():
            ends = [
                self.memory(x, size, "a copy") if self._block_at(x)[1] else x for x in (destination, source)
            ]
            ctypes.memmove(*ends, size)
            self.count_copy(destination, source, size)

        if capture := self.stream(stream).capture:
            capture.sources.append(source)
        self.enqueue(stream, copy)

    def cuStreamCreate(self, handle: POINTER(Handle), flags: c_uint):
        require(flags == cu.CUstream_flags.CU_STREAM_NON_BLOCKING, "only a non-blocking stream is modelled")
        handle[0] = next(self._handles)
        self._streams[handle[0]] = Stream()

    def cuStreamDestroy(self, handle: Handle):
        require(not self.stream(handle).work, "work on this stream was never waited for")
        del self._streams[handle]

    def cuStreamSynchronize(self, handle: Handle):
        require(not self.stream(handle).capture, "a stream cannot be waited for while it is captured")
        self.catch_up(handle)

    def cuStreamBeginCapture(self, handle: Handle, mode: c_int):
        stream = self.stream(handle)
        require(handle != _LEGACY_STREAM and not stream.capture, "this stream cannot be captured now")
        stream.capture = Capture(is_relaxed=mode == _RELAXED)

    def cuStreamEndCapture(self, handle: Handle, graph: POINTER(Handle)):
        stream = self.stream(handle)
        capture, stream.capture = stream.capture, None
        require(capture, "this stream is not being captured")
        if not capture.is_valid:
            return Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        graph[0] = next(self._handles)
        self._graphs[graph[0]] = capture.work
        self._nodes[graph[0]] = capture.sources
        return None

    def cuGraphGetNodes(self, graph: Handle, nodes: POINTER(Handle), count: POINTER(c_size_t)):
        """A node is a copy's source address. The first node stands for all the kernels."""
        every = [_KERNEL_NODE, *self._nodes[graph]]
        for at in range(min(count[0], len(every)) if nodes else 0):
            nodes[at] = every[at]
        count[0] = len(every)

    def cuGraphNodeGetType(self, node: Handle, kind: POINTER(c_int)):
        name = "KERNEL" if node == _KERNEL_NODE else "MEMCPY"
        kind[0] = getattr(cu.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{name}")

    def cuGraphMemcpyNodeGetParams(self, node: Handle, address: Address):
        copy = cu.CUDA_MEMCPY3D(address)
        if self.is_on_device(node):
            copy.srcMemoryType, copy.srcDevice = _MEMORY.CU_MEMORYTYPE_DEVICE, node
        else:
            copy.srcMemoryType, copy.srcHost = _MEMORY.CU_MEMORYTYPE_HOST, node

    def cuGraphInstantiateWithFlags(self, executable: POINTER(Handle), graph: Handle, flags: c_uint64):
        executable[0] = next(self._handles)
        self._graphs[executable[0]] = self._graphs[graph]

    def cuGraphLaunch(self, executable: Handle, stream: Handle):
        for work in self._graphs[executable]:
            self.enqueue(stream, work)

    def cuGraphDestroy(self, graph: Handle):
        del self._graphs[graph]

    def cuGraphExecDestroy(self, executable: Handle):
        del self._graphs[executable]

    def _require_no_strict_capture(self):
        captures = [stream.capture for stream in list(self._streams.values()) if stream.capture]
        require(all(each.is_relaxed for each in captures), "only a relaxed capture allows this call")


DRIVER = Driver()
