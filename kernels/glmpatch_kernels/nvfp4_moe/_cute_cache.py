"""Keeps compiled CuTe DSL kernels in Triton's disk cache, since `cute.compile` has none."""

import hashlib
import re
import tempfile
from functools import cache, partial
from pathlib import Path

import cutlass
import tvm_ffi
from cutlass import cute
from cutlass.cute.runtime import load_module, make_fake_stream
from triton.runtime.cache import get_cache_manager

_FUNCTION, _FILE = "launch", "launch.o"


def compiled(kernel, arguments, arch, options):
    """`kernel.launch` as a function of torch tensors, which launches on torch's current stream.

    The attributes of `kernel` must decide its code and the types of its `arguments`.
    """
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    flags = f"--enable-tvm-ffi --gpu-arch sm_{arch}a {options}"
    compile_now = partial(cute.compile, kernel.launch, *arguments, stream, options=flags)
    if options:  # They may ask for files.
        return compile_now()
    key = repr((type(kernel).__name__, vars(kernel), flags, _compiled_with()))
    folder = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if not (path := folder.get_file(_FILE)):
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            compile_now().export_to_c(file.name, _FUNCTION)
            path = folder.put(file.read(), _FILE)
    return load_module(path, enable_tvm_ffi=True)[_FUNCTION]


@cache
def _compiled_with():
    """The host's part of a kernel uses all that this CPU can do, and machines may share a cache."""
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    cpu = re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    tools = cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__
    return hashlib.sha256(sources).hexdigest(), cpu[0], tools
