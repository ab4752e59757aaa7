"""Tells LLVM of glibc's vector forms of `exp` and the like, so that it vectorizes loops with them.

`mlir-runner` has no flag for that, so the module declares them.
"""

import ctypes
import platform
from functools import cache
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from mesh_dialect.backends.llvm.llvm_tools import find_c_compiler, run_tool
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.ir.symbols import lookup_function, symbol_names

# MLIR lowers the first kind to LLVM's intrinsics, and the second to calls of the C library.
_INTRINSICS = ["exp", "exp2", "log", "log10", "log2", "pow", "sinh", "cosh", "tanh"]
_INTRINSICS += ["sin", "cos", "tan", "asin", "acos", "atan", "atan2"]
_CALLS = ["acosh", "asinh", "atanh", "cbrt", "erf", "erfc", "expm1", "log1p"]
_SUFFIXES = {32: "f", 64: ""}


@cache
def vector_libraries() -> list[Path]:
    """libmvec, where there is one whose names we know. `-lm` links it."""
    path = Path(run_tool([find_c_compiler(), "-print-file-name=libmvec.so.1"]).strip())
    return [path] if path.is_absolute() and platform.machine() == "x86_64" else []


def _register_widths() -> dict[str, int]:
    """By their letters in the x86-64 vector ABI."""
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text().split()
    return {"b": 128, "d": 256} if has_avx2 else {"b": 128}


def _vector_forms(scalar: str, in_c: str, bits: int, count: int) -> tuple[dict[str, str], str]:
    """Their declarations by name, and the attribute that names them on the `scalar` function."""
    declarations, variants = {}, []
    for path in vector_libraries():
        for letter, width in _register_widths().items():
            shape = f"N{width // bits}{'v' * count}"
            symbol = f"_ZGV{letter}{shape}_{in_c}"
            if hasattr(ctypes.CDLL(str(path)), symbol):
                type_ = f"vector<{width // bits}xf{bits}>"
                operands = ", ".join([type_] * count)
                declarations[symbol] = f"llvm.func @{symbol}({operands}) -> {type_}"
                variants.append(f"_ZGV_LLVM_{shape}_{scalar}({symbol})")
    return declarations, f'["vector-function-abi-variant", "{",".join(variants)}"]'


def _declarations(module: ModuleOp, name: str, bits: int) -> dict[str, str]:
    """Of a scalar function and its vector forms, by name. They replace the module's own."""
    count = 2 if name in ("atan2", "pow") else 1
    in_c = name + _SUFFIXES[bits]
    scalar = in_c if name in _CALLS else f"llvm.{name}.f{bits}"
    declarations, variants = _vector_forms(scalar, in_c, bits, count)
    own = lookup_function(module, scalar)
    if not declarations or (own and own.body.blocks):
        return {}
    if own:
        Rewriter.erase_op(own)
    signature = f"@{scalar}({', '.join([f'f{bits}'] * count)}) -> f{bits}"
    if name in _CALLS:
        attributes = f'{{llvm.readnone, passthrough = ["nounwind", "willreturn", {variants}]}}'
        declarations[scalar] = f"func.func private {signature} attributes {attributes}"
    else:
        declarations[scalar] = f"llvm.func {signature} attributes {{passthrough = [{variants}]}}"
    return declarations


def _kept(symbols: list[str]) -> str:
    """Keeps LLVM from dropping the declarations before its vectorizer runs."""
    type_ = f"!llvm.array<{len(symbols)} x ptr>"
    lines = [
        'llvm.mlir.global appending @llvm.compiler.used() {section = "llvm.metadata"}',
        f": {type_} {{",
        f"%list0 = llvm.mlir.poison : {type_}",
    ]
    for n, symbol in enumerate(symbols):
        lines.append(f"%address{n} = llvm.mlir.addressof @{symbol} : !llvm.ptr")
        lines.append(f"%list{n + 1} = llvm.insertvalue %address{n}, %list{n}[{n}] : {type_}")
    return "\n".join([*lines, f"llvm.return %list{len(symbols)} : {type_}", "}"])


def with_vector_math(module: ModuleOp) -> str:
    """The text of `module`, with the declarations for the functions that it uses."""
    ops = {op.name.removeprefix("math.") for op in module.walk()}
    used = ops | symbol_names(module)
    declarations: dict[str, str] = {}
    for name in _INTRINSICS + _CALLS:
        if used & {name, f"{name}f"}:  # As in math.powf, and C's expm1f.
            for bits in _SUFFIXES:
                declarations |= _declarations(module, name, bits)
    header, body = print_module(module, debuginfo=True).split("\n", 1)
    vectors = [symbol for symbol in declarations if symbol.startswith("_ZGV")]
    return "\n".join([header, *declarations.values(), _kept(vectors) if vectors else "", body])
