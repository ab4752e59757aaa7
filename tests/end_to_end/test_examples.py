"""The examples, and the package as a user installs it."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from support import ROOT, run_tool

MLP = ROOT / "examples/mlp.mlir"


@pytest.mark.slow
def test_plain_xdsl_opt_partitions_the_mlp():
    result = run_tool("xdsl-opt", "-p", "mesh-spmdization,canonicalize,cse", MLP)
    assert result.stdout.count("mesh.reduce_scatter") == 1, result.stderr
    assert "check passed" in run_tool("mesh-run", "--check", "-", stdin=result.stdout).stdout


def test_the_package_list_is_complete():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (
        path.parent.relative_to(ROOT)
        for name in ("mesh_dialect", "passes", "tools")
        for path in (ROOT / name).rglob("__init__.py")
    )
    assert set(listed) == {
        ".".join(dict.fromkeys(("mesh_dialect", *folder.parts))) for folder in folders
    }


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("CI"), reason="it downloads the build tools")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps"], check=True)

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # From a copy without the symlinks, as some checkouts are.
        skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests")
        copy = shutil.copytree(ROOT, tmp_path / "copy", symlinks=True, ignore=skipped)
        for name in ("passes", "tools"):
            (copy / "mesh_dialect" / name).unlink()
        pip("wheel", copy, "-w", tmp_path)
        (package,) = tmp_path.glob("*.whl")
    pip("install", package, "--target", site := tmp_path / "site")
    assert not (site / "passes").exists() and not (site / "tools").exists()
    script = "import mesh_dialect.tools.mesh_opt as tool; print(tool.__file__); tool.main()"
    command = [sys.executable, "-c", script, "--mesh-partition", MLP]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True
    )
    assert str(site) in output and "mesh.reduce_scatter" in output
