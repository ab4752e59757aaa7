"""examples/plugin, laid out as pip would install it."""

import os
import tomllib

import pytest
from support import ROOT, run_tool

PLUGIN = ROOT / "examples/plugin"


@pytest.mark.slow
def test_an_installed_plugin_brings_its_rule_and_kernel_to_every_tool(tmp_path):
    project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
    (record := tmp_path / "acoustics_dialect-1.0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    ((group, entries),) = project["entry-points"].items()
    lines = (f"{name} = {target}\n" for name, target in entries.items())
    (record / "entry_points.txt").write_text(f"[{group}]\n{''.join(lines)}")
    paths = filter(None, [str(tmp_path), str(PLUGIN), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    for command, expected in (
        (["mesh-opt", "--mesh-partition"], "mesh.reduce_scatter"),
        (["xdsl-opt", "-p", "mesh-partition"], "mesh.reduce_scatter"),
        (["mesh-run", "--check"], "check passed"),
        (["mesh-report"], "reduce_scatter"),
    ):
        result = run_tool(*command, PLUGIN / "peaks.mlir", env=environment)
        assert expected in result.stdout and not result.stderr, result.stderr
