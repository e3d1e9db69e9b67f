"""Runs our Gluon kernels in Triton's interpreter, which knows only plain Triton.

A layout says where values live, never what they are, so without its layouts a Gluon kernel is a
Triton kernel that computes the same thing. Shared memory becomes a NumPy array. An asynchronous
copy spoils its destination at once and lands only when waited for, so a miscounted wait shows.
Specialised warps are threads that take turns, each running until it has to wait at a barrier.
"""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

_TORCH_DTYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}
_Builder = interpreter.InterpreterBuilder
_stock_dot = _Builder.create_dot


def _convert(_builder, source, target_type, _rounding=None):
    """Torch's conversions: the interpreter's own truncate BF16 and miss FP8's NaN."""
    target = target_type.scalar
    raw = torch.from_numpy(source.data.copy(order="C").view(np.uint8))
    values = raw.view(_TORCH_DTYPES[source.dtype.scalar]).to(_TORCH_DTYPES[target])
    data = values.view(torch.uint8).numpy().view(interpreter._get_np_dtype(target))
    return interpreter.TensorHandle(data, target)


def _dot(builder, a, b, *rest):
    """The interpreter would multiply the bit patterns of BF16 operands."""
    a, b = (_convert(builder, operand, tl.float32) for operand in (a, b))
    return _stock_dot(builder, a, b, *rest)


_Builder.create_fp_ext = _Builder.create_fp_trunc = _Builder.create_fp_to_fp = _convert
_Builder.create_dot = _dot
# The interpreter swaps the language at every call of a device function, and finds it among that
# function's globals. Swapping all of it once for each launch is many times faster.
_LANGUAGE = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
_stock_patch_lang = interpreter._patch_lang
interpreter._patch_lang = lambda _function: _stock_patch_lang(_LANGUAGE)
interpreter.InterpretedFunction.__call__ = lambda self, *args, **kw: self.rewrite()(*args, **kw)
tl.block_type.layout = None
tl.constexpr.__rmod__ = lambda self, other: tl.constexpr(other % self.value)


def _ignored(*_args, **_kwargs):
    return None


def _plain(value):
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


class _SharedMemory:
    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, data.shape

    def _tensor(self, data):
        handle = interpreter.TensorHandle(data.copy(), self.dtype)
        return tl.tensor(handle, tl.block_type(self.dtype, list(data.shape)))

    def spoil(self):
        kind = self.data.dtype
        self.data[...] = np.nan if kind.kind == "f" else min(0x7FFF, np.iinfo(kind).max)

    def index(self, index):
        return _SharedMemory(self.data[_plain(index)], self.dtype)

    def slice(self, start, length, dim=0):
        window = slice(_plain(start), _plain(start) + _plain(length))
        return _SharedMemory(self.data[(slice(None),) * dim + (window,)], self.dtype)

    def reshape(self, shape):
        return _SharedMemory(self.data.reshape([_plain(size) for size in shape]), self.dtype)

    _reinterpret = reshape

    def permute(self, order):
        return _SharedMemory(self.data.transpose(list(order)), self.dtype)

    def load(self, _layout):
        return self._tensor(self.data)

    def gather(self, indices, axis):
        return self._tensor(np.take_along_axis(self.data, indices.handle.data, axis))

    def scatter(self, values, indices, axis):
        np.put_along_axis(self.data, indices.handle.data, values.handle.data, axis)

    def atomic_scatter_add(self, values, indices, _axis, mask):
        wanted = mask.handle.data
        np.add.at(self.data, indices.handle.data[wanted], values.handle.data[wanted])

    def store(self, value):
        self.data[...] = value.handle.data


class _AsyncCopies(threading.local):
    def __init__(self):
        self._open, self._committed = [], []

    def async_load(self, destination, pointer, mask=None):
        destination.spoil()
        self._open.append((destination, tl.load(pointer, mask)))

    def commit_group(self):
        self._committed.append(self._open)
        self._open = []

    def wait_group(self, outstanding):
        while len(self._committed) > _plain(outstanding):
            for destination, value in self._committed.pop(0):
                destination.store(value)


class _Barriers:
    """A barrier's word holds the arrivals that end a phase, above a count of all arrivals."""

    MBarrierLayout = staticmethod(_ignored)
    turn = threading.Condition()

    def init(self, barrier, count):
        barrier.data[0] = _plain(count) << 32

    def arrive(self, barrier):
        barrier.data[0] += 1
        self.turn.notify_all()

    def wait(self, barrier, phase, pred=True):
        def is_over():
            count, arrivals = divmod(barrier.data[0], 1 << 32)
            return arrivals // count % 2 != _plain(phase)

        if pred and not self.turn.wait_for(is_over, timeout=60):
            raise TimeoutError("a barrier's phase never ended")


class _LayoutFreeGluon:
    BlockedLayout = SliceLayout = DotOperandLayout = staticmethod(_ignored)
    NVMMADistributedLayout = NVMMASharedLayout = SwizzledSharedLayout = staticmethod(_ignored)
    DistributedLinearLayout = barrier = staticmethod(_ignored)

    def __getattr__(self, name):
        # Looked up late: the interpreter swaps these functions while a kernel runs.
        return getattr(tl, name)

    def arange(self, start, end, _layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, _layout):
        return tl.full(shape, value, dtype)

    def zeros(self, shape, dtype, layout):
        return self.full(shape, 0, dtype, layout)

    def to_tensor(self, value):
        return interpreter.interpreter_semantic.to_tensor(value)

    def convert_layout(self, value, _layout, assert_trivial=False):
        return value

    def warp_specialize(self, partitions, _warps, _registers):
        def run(function, arguments):
            with _Barriers.turn:
                function(*arguments)

        with ThreadPoolExecutor(len(partitions)) as pool:
            for ended in as_completed([pool.submit(run, *each) for each in partitions]):
                ended.result()

    def allocate_shared_memory(self, dtype, shape, _layout, value=None):
        data = np.empty([_plain(size) for size in shape], interpreter._get_np_dtype(dtype))
        memory = _SharedMemory(data, dtype)
        memory.spoil()
        if value is not None:
            memory.store(value)
        return memory


def jit(function=None, **options):
    if function is None:
        return lambda function: jit(function, **options)
    kernel = triton.jit(function, **options)
    # The interpreter rebuilds it with annotations as text, and then knows only "tl.constexpr".
    kernel.rewrite().__annotations__ = function.__annotations__
    return kernel


def mma_v2(a, b, accumulator):
    return tl.dot(a, b, accumulator)


def _warpgroup_mma(a, b, accumulator, **_):
    a = a.load(None) if isinstance(a, _SharedMemory) else a
    return tl.dot(a, b.load(None), accumulator)


gl = _LayoutFreeGluon()
async_copy = _AsyncCopies()
hopper = SimpleNamespace(
    fence_async_shared=_ignored,
    mbarrier=_Barriers(),
    warpgroup_mma_init=lambda accumulator: accumulator,
    warpgroup_mma=_warpgroup_mma,
    warpgroup_mma_wait=lambda _outstanding, deps: deps[0] if len(deps) == 1 else tuple(deps),
)
