"""mesh-opt as a user runs it: flags, files of every kind, limits, and ways to end."""

import os
import resource
import signal
import subprocess
import sys

import pytest
from support import BIN, run_tool

from mesh_dialect import limits
from mesh_dialect.diagnostics import MeshError, MeshWarning, Position
from mesh_dialect.tools.expectations import mismatches
from mesh_dialect.tools.pass_pipeline import make_pass, parse_pass_pipeline

PROGRAM = """// a comment
func.func @f(%x: f32) -> (f32, f32) {
  %0 = arith.negf %x : f32
  %1 = arith.negf %x : f32
  return %0, %1 : f32, f32
}
"""


def mesh_opt(*arguments, stdin=None):
    """Under a cap on memory and on time."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    result = run_tool("mesh-opt", *arguments, stdin=stdin, preexec_fn=cap, timeout=300)
    assert "Traceback" not in result.stderr and "internal error" not in result.stderr
    return result


@pytest.mark.slow
def test_a_diagnostic_has_place_line_and_caret(tmp_path):
    path = tmp_path / "in.mlir"
    path.write_text("func.func @f() {\n\treturn %x : f32 // \x1b[2J\n}")
    result = mesh_opt(path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines() == [
        f"{path}:2:9: error: %x is used but not defined",
        "\treturn %x : f32 // ?[2J",
        "\t       ^",
    ]


@pytest.mark.slow
def test_passes_run_in_the_order_given_in_any_spelling():
    flags = [
        "--cse",
        "-p",
        "dce",
        "-canonicalize",
        "--pass-pipeline=builtin.module(func.func(dce))",
    ]
    result = mesh_opt("-", *flags, "-mlir-timing", "--mlir-print-ir-after-all", stdin=PROGRAM)
    ran = [line.split()[-1] for line in result.stderr.splitlines() if "IR after" in line]
    assert ran == ["cse", "dce", "canonicalize", "dce"]
    assert result.stdout.count("arith.negf") == 1
    assert result.stderr.splitlines()[-1].endswith("s  total")


def test_options():
    (first, second) = parse_pass_pipeline(
        "any(mlir-opt{generic=false executable='/a b/c.x'} , mlir-opt{arguments='-a,b',c generic})"
    )
    assert (first.generic, first.executable) == (False, "/a b/c.x")
    assert (second.generic, second.arguments) == (True, ("-a,b", "c"))
    assert make_pass("mlir-opt", "executable=plans/12.toml").executable == "plans/12.toml"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--canonicalise", "did you mean canonicalize?"),
        ("--cse=fast=true", "cse has no option fast"),
        ("--pass-pipeline=builtin.module(cse", "lacks a closing parenthesis"),
        ("--pass-pipeline=cse{", "cannot read the pass pipeline"),
        ("-z", "unrecognized argument"),
    ],
)
def test_bad_flags_exit_2(flag, message):
    result = mesh_opt(flag, stdin="")
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.slow
def test_version_and_list():
    assert mesh_opt("--version").stdout.startswith("mesh-opt 0.")
    names = set(mesh_opt("--list-passes").stdout.split())
    assert {"mesh-partition", "shard-partition", "canonicalize"} <= names


@pytest.mark.slow
def test_verify_diagnostics_fails_both_ways():
    text = "// expected-error @+1 {{nothing}}\nmodule {}\n// -----\nbad.op\n"
    result = mesh_opt("--split-input-file", "--verify-diagnostics", stdin=text)
    assert result.returncode == 1
    assert '<stdin>:1:4: error: expected error "nothing" was not produced' in result.stderr
    assert "<stdin>:4:1: error: unexpected error: operation bad.op is not" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_line_ends_bom_tabs_and_accents_change_nothing(tmp_path, line_end):
    path = tmp_path / "größe 1.txt"
    messy = (
        PROGRAM.replace("  ", "\t").replace("a comment", "größe ✓ \u2028 x").replace("\n", line_end)
    )
    path.write_bytes(b"\xef\xbb\xbf" + messy.rstrip().encode())
    assert mesh_opt(path).stdout == mesh_opt(stdin=PROGRAM).stdout != ""


def test_expected_warnings():
    text = "// expected-warning @below {{slow}}\n// expected-warning @below {{large}}\nop\n"
    slow, large = (MeshWarning(f"it is {word}", Position("f", 3, 1)) for word in ("slow", "large"))
    assert mismatches([slow, large], text, "f", 1) == []
    errors = mismatches([slow, MeshError(large.message, large.position)], text, "f", 1)
    assert [error.message for error in errors] == [
        "unexpected error: it is large",
        'expected warning "large" was not produced',
    ]


@pytest.mark.slow
def test_empty_input_is_an_empty_module():
    assert mesh_opt(stdin="").stdout == "builtin.module {\n}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "1:1: error: cannot read the file: No such file"),
        (b"module {}\n\x00\x01", "2:1: error: this is a binary file"),
        (b"// caf\xe9", "1:7: error: this is a binary file, or text that is not UTF-8"),
        (b"ML\xefR\x0d\x00", "1:1: error: this is MLIR bytecode"),
    ],
)
def test_unreadable_files(tmp_path, content, message):
    if content:
        (tmp_path / "in").write_bytes(content)
    result = mesh_opt(tmp_path / "in")
    assert result.returncode == 1 and result.stderr.startswith(f"{tmp_path}/in:{message}")


@pytest.mark.slow
def test_output_is_written_whole_or_not_at_all(tmp_path):
    target, link = tmp_path / "out.mlir", tmp_path / "link.mlir"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    assert mesh_opt("--split-input-file", "-o", link, stdin=PROGRAM + "// -----\n?").returncode == 1

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))

    full = run_tool("mesh-opt", "-o", link, stdin=PROGRAM, preexec_fn=small_files)
    assert full.returncode == 1 and "cannot write" in full.stderr
    assert target.read_text() == "old"
    assert mesh_opt("-o", link, stdin=PROGRAM).returncode == 0
    assert "func.func" in target.read_text() and target.stat().st_mode & 0o777 == 0o640
    assert link.is_symlink() and len(list(tmp_path.iterdir())) == 2


def start(**streams):
    return subprocess.Popen(
        [BIN / "mesh-opt"], stdin=subprocess.PIPE, stderr=subprocess.PIPE, **streams
    )


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    process = start(stdout=writer)
    os.close(writer)
    assert process.communicate(PROGRAM.encode())[1] == b""
    assert process.returncode == 141


def test_ctrl_c_ends_quietly():
    process = start(stdout=subprocess.PIPE)
    process.stdin.write(b" " * 2**18)  # more than a pipe holds, so the tool is reading by now
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == (b"", b"")
    assert process.returncode == 130


@pytest.mark.slow
def test_start_up_imports_no_more_than_it_needs():
    script = (
        "import sys; from mesh_dialect.tools.mesh_opt import main; main([]);"
        "print([m for m in sys.modules if m.endswith(('numpy', 'rich', 'linalg', 'tosa'))])"
    )
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, input=PROGRAM, capture_output=True, text=True)
    assert result.stdout.endswith("}\n[]\n")


def test_evaluating_an_index_loads_neither_linalg_nor_the_small_floats():
    text = """mesh.mesh @m(shape = 2)
    !t = tensor<8xf32>
    func.func @f(%a: !t) -> tensor<4xf32> {
      %x = mesh.shard %a to <@m, [[0]]> : !t
      %one = stablehlo.constant dense<1> : tensor<i32>
      %i = stablehlo.add %one, %one : tensor<i32>
      %0 = stablehlo.dynamic_slice %x, %i, sizes = [4] : (!t, tensor<i32>) -> tensor<4xf32>
      return %0 : tensor<4xf32>
    }"""
    script = (
        "import sys; from mesh_dialect.tools.mesh_opt import main; main(['--mesh-partition']);"
        "print([m for m in sys.modules if m.endswith(('ml_dtypes', 'rules.linalg', 'evaluation'))])"
    )
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.stdout.endswith("}\n['mesh_dialect.runtime.kernels.evaluation']\n")


def attribute(text):
    return f"module attributes {{my.value = {text}}} {{}}"


def aliases(count, template):
    lines = [f"#a{n + 1} = {template.replace('#a', f'#a{n}')}" for n in range(count)]
    return "\n".join(["#a0 = loc(unknown)", *lines])


DEEP = 100_000
TOO_DEEP = f"nested more than {limits.MAX_NESTING_DEPTH} deep"
PAST_A_LIMIT = {
    "regions": ("module {" * DEEP, TOO_DEEP),
    "lists": (attribute("[" * DEEP), TOO_DEEP),
    "types": (attribute("tuple<" * DEEP), TOO_DEEP),
    "dense": (attribute("dense<" + "[" * DEEP), TOO_DEEP),
    "locations": ("module {} loc(" + '"a"(' * DEEP, TOO_DEEP),
    "alias chain": (aliases(DEEP, 'loc("x"(#a))'), TOO_DEEP),
    "alias doubling": (aliases(80, "[#a, #a]"), f"more than {limits.MAX_ALIAS_EXPANSION} char"),
    "affine brackets": (attribute("affine_map<(i) -> " + "(" * DEEP), TOO_DEEP),
    "affine sum": (attribute("affine_map<(i, j) -> (i" + " + j * 2" * DEEP + ")>"), TOO_DEEP),
    "integer width": (attribute("1 : i99999999999999"), "at most 16777215 bits"),
    "open string": (attribute('"' + "a" * DEEP), "does not end on its line"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_names_it(case):
    text, message = PAST_A_LIMIT[case]
    result = mesh_opt(stdin=text)
    assert result.returncode == 1 and message in result.stderr
    assert len(result.stderr) < 1000


@pytest.mark.slow
def test_a_file_that_is_too_large_is_not_read(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    assert f"over {limits.MAX_FILE_BYTES} bytes, the limit" in mesh_opt(tmp_path / "sparse").stderr


@pytest.mark.slow
def test_nesting_just_within_the_limit():
    depth = limits.MAX_NESTING_DEPTH - 5
    body = "scf.if %c {\n" * depth + 'cf.assert %c, "m"' + "}" * depth
    result = mesh_opt("--cse", stdin=f"func.func @f(%c: i1) {{ {body} return }}")
    assert result.stdout.count("scf.if") == depth


@pytest.mark.slow
def test_a_chain_of_100_000_ops():
    body = "".join(f"%{n + 1} = arith.negf %{n} : tensor<4xf32>\n" for n in range(100_000))
    text = f"func.func @f(%0: tensor<4xf32>) {{\n{body}return\n}}"
    assert mesh_opt(stdin=text).stdout.count("arith.negf") == 100_000


def test_a_limit_takes_units_but_no_other_text():
    with pytest.raises(ValueError, match=r"mesh-partition: expected a size such as .*lots"):
        make_pass("mesh-partition", "memory-limit=lots")
    assert make_pass("mesh-partition", "memory-limit=64KiB").limit == 65536


@pytest.mark.slow
def test_a_truncated_file_is_called_that():
    result = run_tool("mesh-opt", stdin="func.func @f() {\n  return\n")
    assert result.returncode == 1 and "error: the input ends too early" in result.stderr


@pytest.mark.slow
def test_the_help_states_a_shared_option_once():
    text = run_tool("mesh-opt", "--help").stdout
    assert text.count("memory-limit (none)") == 1
    title, _, options = text.partition("shared options of")[2].partition(":")
    assert "mesh-partition" in title and "mesh-autoshard" in title
    assert "memory-limit" in options and "write-plan" not in options
