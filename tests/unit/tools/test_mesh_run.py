"""mesh-run as a user starts it."""

import os
import pty
import re
import subprocess
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import BIN, DATA, peer_module, peer_tool, run_tool, shared

from mesh_dialect.runtime.npz import read_arguments
from mesh_dialect.tools.mesh_run import main

PROGRAMS = DATA / "programs"
MLP = (PROGRAMS / "mlp.mlir").read_text()
PARTIAL = """mesh.mesh @m(shape = ?)
func.func @f(%x: tensor<?x6xbf16>) -> tensor<?x6xbf16> {
  %0 = mesh.shard %x to <@m, [[]], partial = sum[0]> : tensor<?x6xbf16>
  %1 = mesh.shard %0 to <@m, [[0]]> annotate_for_users : tensor<?x6xbf16>
  return %1 : tensor<?x6xbf16>
}
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_on(text, *flags):
        Path("in.mlir").write_text(text)
        status = main(["in.mlir", *flags])
        return status, *capsys.readouterr()

    return run_on


def mlp_inputs():
    rng = np.random.default_rng(0)
    return {
        f"arg{n}": rng.normal(size=shape) for n, shape in enumerate([(6, 8), (8, 16), (16, 12)])
    }


@pytest.mark.parametrize(
    ("ids", "devices"),
    [("0, 1, 2, 3", "0..3"), ("4, 5, 6, 7", "4..7"), ("7, 5, 3, 1", "7, 5, 3, 1")],
)
def test_the_mlp_gives_numpys_values_on_any_devices(run, ids, devices):
    np.savez("in.npz", **mlp_inputs())
    text = MLP.replace("(shape = 4)", f"(shape = 4) {{device_ids = array<i64: {ids}>}}")
    status, out, err = run(
        text, "--inputs=in.npz", "--output=out.npz", "--check", "--replica-groups"
    )
    assert (status, err) == (0, "")
    assert f"@mlp ran on devices {devices}: 1 collective, 216 bytes sent per device" in out
    assert f"positions [[0, 1, 2, 3]], devices [[{ids}]]" in out
    x, w1, w2 = mlp_inputs().values()
    np.testing.assert_allclose(
        np.load("out.npz")["result0"], np.maximum(x @ w1, 0) @ w2 + 0.5, 1e-4, 1e-4
    )


def test_two_functions_run_on_the_two_halves_of_a_mesh(run):
    halves = [
        MLP.replace("@mlp", f"@f{n}")
        .replace("@m,", f"@m{n},")
        .replace(
            "@m(shape = 4)", f"@m{n}(shape = 4) {{parent = @all, offsets = array<i64: {4 * n}>}}"
        )
        for n in range(2)
    ]
    text = "mesh.mesh @all(shape = 8)\n" + "".join(halves)
    status, out, _ = run(text, "--check")
    assert status == 0 and "@f0 ran on devices 0..3" in out and "@f1 ran on devices 4..7" in out
    first, second = (line for line in out.splitlines() if "result0" in line)
    assert first == second
    assert "choose a function with --entry: @f0, @f1" in run(text)[2]
    assert run(text.replace("@f1", "@main"))[1].startswith("@main ran on devices 4..7")


@pytest.mark.parametrize("name", ["control-flow", "partial-traps", "uneven-and-position"])
def test_check_takes_every_public_function(run, name):
    text = shared(f"cases/{name}.mlir").read_text()
    status, out, err = run(text, "--check")
    assert (status, err) == (0, "")
    assert out.count("check passed: ") == text.count("func.func @")


def test_the_inputs_and_the_flag_bind_what_is_dynamic(run):
    x = np.arange(36).reshape(6, 6).astype(ml_dtypes.bfloat16)
    np.savez("in.npz", arg0=x)
    status, out, _ = run(
        PARTIAL, "--inputs=in.npz", "--mesh-shape=3", "--output=out.npz", "--check"
    )
    assert status == 0 and "devices 0..2: 1 collective, 48 bytes" in out
    np.testing.assert_array_equal(np.load("out.npz")["result0"], x.astype(np.float32), strict=True)
    status, _, err = run(PARTIAL, "--inputs=in.npz", "--mesh-shape=m=4", "--output=none.npz")
    assert status == 1 and err.startswith("in.mlir:") and not Path("none.npz").exists()
    assert run(PARTIAL, "--check")[0] == 0


@pytest.mark.parametrize(
    "backend", ["sim", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llvm", "xla"))]
)
def test_repeated_calls_are_timed_beside_the_estimate(backend):
    peer_module({"sim": "numpy", "llvm": "mpi4py", "xla": "jax"}[backend])
    if backend == "llvm":
        peer_tool("mlir-runner-22")
    flags = "--repeat=3", "--machine=cpu", "--check", f"--backend={backend}"
    output = run_tool("mesh-run", PROGRAMS / "mlp.mlir", *flags).stdout
    assert re.search(r"takes [\d.]+ \w+, the median of 3; the estimate for cpu is \d", output)
    assert "check passed" in output


def test_the_seed_decides_the_inputs(run):
    assert run(MLP, "--seed=1") == run(MLP, "--seed=1") != run(MLP)


@pytest.mark.slow
def test_a_partitioned_file_runs_alike_and_says_what_it_checked(run):
    partitioned = run_tool("mesh-opt", "--mesh-partition", PROGRAMS / "uneven.mlir").stdout
    assert run(partitioned) == run((PROGRAMS / "uneven.mlir").read_text())
    status, out, _ = run(partitioned, "--check")
    assert status == 0 and "without an original to compare with" in out and "replicas agree" in out


def test_check_of_a_partitioned_file_finds_a_piece_taken_for_the_whole(run):
    status, _, err = run(
        """mesh.mesh @m(shape = 2)
        func.func @f(%x: tensor<4xf32>) -> tensor<2xf32> attributes {mesh.interface = {version = 1,
            meshes = [@m], arguments = ["4 <@m, [[]], partial = sum[0]>"], results = ["4 <@m, [[0]]>"]}} {
          %r = mesh.all_slice %x on @m mesh_axes = [0] slice_axis = 0 : tensor<4xf32> -> tensor<2xf32>
          return %r : tensor<2xf32>
        }""",
        "--check",
    )
    assert status == 1 and "in.mlir:5:11: error: result0 of @f differs from a run with other" in err


def test_per_device_arrays_have_a_leading_device_dimension(run):
    text = shared("cases/spelled-out.mlir").read_text()
    x = np.random.default_rng(0).integers(0, 9, (4, 12, 6))
    np.savez("in.npz", arg0=x)
    assert run(text, "--entry=fuses", "--per-device", "--inputs=in.npz", "--output=out.npz")[0] == 0
    np.testing.assert_array_equal(np.load("out.npz")["result0"], x.sum(0).reshape(4, 3, 6))
    assert "run it with --per-device" in run(text, "--entry=fuses")[2]


def test_nans_are_a_warning(run):
    np.savez("in.npz", arg0=np.full((2, 6), np.nan))
    status, _, err = run(PARTIAL, "--inputs=in.npz", "--check")
    assert status == 0 and "warning: result0: 12 of 12 elements are NaN" in err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arg1": np.zeros((16, 8))}, "arg1 of @mlp: expected the shape [8x16], got [16x8]"),
        ({"arg2": None}, "arg2 is missing; the function takes 3 arguments"),
        ({"arg3": np.zeros(1)}, "it holds arg3, but the function takes 3 arguments"),
        ({"arg0": np.full((6, 8), "a")}, "expected elements of f32, got <U1"),
        ({"arg0": np.full((6, 8), 1j)}, "expected elements of f32, got complex128"),
        ({"arg0": np.array([{}])}, "holds Python objects"),
    ],
)
def test_bad_arrays(run, change, message):
    np.savez("in.npz", **{k: v for k, v in (mlp_inputs() | change).items() if v is not None})
    status, out, err = run(MLP, "--inputs=in.npz")
    assert (status, out) == (1, "") and message in err


def test_bad_files_and_flags(run):
    with zipfile.ZipFile("cut.npz", "w") as archive:
        archive.writestr("arg0.npy", b"\x93NUMPY\x01\x00\x10\x00{'descr': ")
    for flag, message in {
        "--inputs=absent.npz": "No such file",
        "--inputs=in.mlir": "it is not a .npz file",
        "--inputs=cut.npz": "cannot read the inputs cut.npz",
        "--output=absent/out.npz": "cannot write absent/out.npz",
        "--entry=g": "unknown function @g; the module has @f",
        "--mesh-shape=2x2": "does not fit any mesh",
        "--mesh-shape=100000": "MAX_SIMULATED_DEVICES",
    }.items():
        status, out, err = run(PARTIAL, flag)
        assert (status, out) == (1, "") and message in err, flag
    assert "no function to run" in run("")[2]
    for flag in ("--mesh-shape=0", "--mesh-shape=2x", "--seed=-1", "--backend=tpu"):
        with pytest.raises(SystemExit, match="2"):
            run(PARTIAL, flag)


def test_large_inputs_are_mapped_unless_compressed(tmp_path):
    arrays = {"arg0": np.arange(2**18).reshape(2**8, -1).T, "arg1": np.arange(2**18)}
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / f"{save.__name__}.npz", **arrays)
        loaded = read_arguments(str(tmp_path / f"{save.__name__}.npz"), 2)
        for array, expected in zip(loaded, arrays.values(), strict=True):
            np.testing.assert_array_equal(array, expected)
            assert isinstance(array.base, np.memmap) == (save is np.savez)


@pytest.mark.slow
def test_a_long_run_shows_progress_on_a_terminal(tmp_path):
    file = tmp_path / "endless.mlir"
    file.write_text("""func.func @f() {
        %yes = arith.constant true
        scf.while : () -> () { %on = arith.ori %yes, %yes : i1 scf.condition(%on) } do { scf.yield }
        return
      }""")
    ours, theirs = pty.openpty()
    environment, seen = {**os.environ, "TERM": "xterm"}, b""
    with subprocess.Popen([BIN / "mesh-run", file], stderr=theirs, env=environment) as process:
        os.close(theirs)
        try:
            while b" ops)" not in seen and len(seen) < 10**5:
                seen += os.read(ours, 1024)
        finally:
            process.kill()
            os.close(ours)
    assert b"running @f (" in seen


def test_an_unsupported_integer_width_is_refused_at_its_op(run):
    text = """func.func @f(%x: i8) -> i8 {
      %narrow = arith.trunci %x : i8 to i5
      %wide = arith.extsi %narrow : i5 to i8
      return %wide : i8
    }"""
    status, _, err = run(text)
    assert status == 1 and err.startswith("in.mlir:2:") and "type i5 is not supported" in err


def test_every_function_that_is_not_private_is_checked(run):
    text = "func.func @a() { return } func.func nested @b() { return } func.func private @c() { return }"
    status, out, _ = run(text, "--check")
    assert status == 0 and "@a ran" in out and "@b ran" in out and "@c" not in out


def test_the_options_of_partitioning_are_flags(run):
    status, out, err = run(MLP, "--check", "--machine=h100-80gb", "--memory-limit=64B")
    assert status == 0 and "check passed" in out and "the memory limit of 64" in err
    status, _, err = run(MLP, "--machine=h1000")
    assert status == 1 and "h100-80gb" in err and "internal" not in err
    with pytest.raises(SystemExit, match="2"):
        run(MLP, "--memory-limit=0")
