"""The single instructions that the CuTe DSL kernels are made of. Addresses are plain integers."""

from cutlass import Float32, Int16, Int32, Int64
from cutlass._mlir.dialects import llvm

from glmpatch_kernels.nvfp4_moe._fp4 import scale_ptx, word_ptx

_CONSTRAINTS = {Int16: "h", Int32: "r", Int64: "l", Float32: "f"}


def _ptx(text, results, operands, *, pure):
    """Inline PTX whose $0, $1, ... are the results (a list of types), then the operands."""
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[type(operand)] for operand in operands]
    types = [kind.mlir_type for kind in results]
    out = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [operand.ir_value() for operand in operands],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    if len(results) == 1:
        return [results[0](out)]
    return [kind(llvm.extractvalue(types[i], out, [i])) for i, kind in enumerate(results)]


def load_now(pointer):
    """The Int32 at a global pointer. The compiler may not sink this load past a branch."""
    return _ptx("ld.relaxed.gpu.global.b32 $0, [$1];", [Int32], [pointer.toint()], pure=False)[0]


def load_words(pointer):
    """The four Int32 at a global pointer, past L1."""
    text = "ld.global.cg.v4.b32 {$0, $1, $2, $3}, [$4];"
    return _ptx(text, [Int32] * 4, [pointer.toint()], pure=False)


def store_word(pointer, word):
    _ptx("st.global.b32 [$0], $1;", [], [pointer.toint(), word], pure=False)


def send_word(address, word):
    """To memory that another GPU polls."""
    _ptx("st.relaxed.sys.global.b32 [$0], $1;", [], [Int64(address), word], pure=False)


def stamp(pointer):
    """Have the block's first thread raise the Int64 at a global pointer to the present time."""
    text = """{ .reg .pred first; .reg .b32 thread; .reg .b64 now;
        mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0; mov.u64 now, %globaltimer;
        @first red.relaxed.gpu.global.max.u64 [$0], now; }"""
    _ptx(text, [], [pointer.toint()], pure=False)


def copy_async(shared, source, size, *, streaming=False):
    """Start copying 4, 8 or 16 bytes. With `streaming`, L2 fetches 256 bytes at a time."""
    cache = "cg" if size == 16 else "ca"  # only whole 16 bytes can bypass L1
    prefetch = ".L2::256B" if streaming else ""
    text = f"cp.async.{cache}.shared.global{prefetch} [$0], [$1], {size};"
    _ptx(text, [], [Int32(shared), Int64(source)], pure=False)


def pack(first, second):
    """Two Float32 as a BF16 pair."""
    return _ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", [Int32], [first, second], pure=True)[0]


def unpack(pair):
    """A BF16 pair as two Float32."""
    text = "{ .reg .b32 a; shl.b32 a, $2, 16; and.b32 $1, $2, 0xFFFF0000; mov.b32 $0, a; }"
    return _ptx(text, [Float32] * 2, [pair], pure=True)


def load_shared(address, index):
    """The Int32 at a shared address, or anything if the `index` that led there is negative."""
    text = "{ .reg .pred on; setp.ge.s32 on, $2, 0; @on ld.shared.b32 $0, [$1]; }"
    return _ptx(text, [Int32], [address, index], pure=False)[0]


def expand_scales(pair, native):
    """The two E4M3 scales in an Int32's low half, each as a BF16 pair for `expand_word`."""
    factors = _ptx(scale_ptx(native), [Int16] * 2, [Int16(pair)], pure=True)
    return _ptx("mov.b32 $0, {$2, $2}; mov.b32 $1, {$3, $3};", [Int32] * 2, factors, pure=True)


def expand_word(word, scale, native):
    """Eight FP4 weights as four BF16 pairs in `pair_order`: each weight / SHORTFALL, exactly."""
    # The text numbers its operands as Triton passes them, with the word once for each weight.
    return _ptx(word_ptx(native), [Int32] * 4, [*[word] * 8, scale], pure=True)


def mma(a, b, c):
    """c + a @ b on one lane's fragments: four and two BF16 pairs, and four FP32 sums."""
    text = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return _ptx(text, [Float32] * 4, [*a, *b, *c], pure=False)
