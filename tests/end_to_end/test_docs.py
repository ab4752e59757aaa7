"""The manual's examples run, and its generated pages are current."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import BIN, ROOT, peer_module, peer_tool

import mesh_dialect
from mesh_dialect import limits, read_module

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(command, folder, code):
    peers = {"jax": "import jax|backend xla", "mpi4py": "backend mpi", "torch_mlir": "import torch"}
    for needed, pattern in (*peers.items(), ("flax", "from flax"), ("equinox", "import equinox")):
        if re.search(pattern, code):
            peer_module(needed)
    if re.search("backend llvm|emit-object", code):
        peer_module("mpi4py")
        peer_tool("mlir-runner-22")
    for name in ("examples", "tests", "benchmarks"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "120"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=folder, env=environment, **options)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    result = run([sys.executable, "-c", code], tmp_path, code)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.name)
def test_console_examples(page, tmp_path):
    for session in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, *expected = session.replace("\\\n", "").splitlines()
        result = run(["bash", "-o", "pipefail", "-c", command], tmp_path, command)
        assert result.returncode == any("error:" in line for line in expected), result.stdout
        rest = " ".join(result.stdout.split())
        for piece in (piece for line in expected for piece in line.split("...")):
            _, found, rest = (
                rest.partition(" ".join(piece.split())) if piece.strip() else ("", "-", rest)
            )
            assert found, f"{command} does not print {piece!r}:\n{result.stdout}"


@pytest.mark.slow
def test_generated_pages_are_current():
    # In a process of its own, since other tests register rules.
    script = "import json, runpy, sys; print(json.dumps(runpy.run_path(sys.argv[1])['pages']()))"
    pages = subprocess.check_output([sys.executable, "-c", script, ROOT / "docs/generate.py"])
    for name, text in json.loads(pages).items():
        assert (ROOT / "docs" / name).read_text() == text, "run docs/generate.py"


def test_the_dialect_reference_has_a_valid_example_of_every_op():
    meshes, *examples = blocks(ROOT / "docs/dialect.md", "mlir")
    head = "mesh.mesh @m(shape = 2x3) func.func @f(%x: tensor<6x12xf32>, %i: index)"
    modules = [read_module(meshes), *(read_module(f"{head} {{ {e} return }}") for e in examples)]
    shown = {op.name for module in modules for op in module.walk()}
    assert shown >= {op.name for op in mesh_dialect.MeshDialect.operations}


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([\w./-]+)(?:#[\w-]*)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_public_names_and_the_limits_are_listed():
    api, stated = ((ROOT / "docs" / name).read_text() for name in ("api.md", "limits.md"))
    for name in mesh_dialect.__all__:
        assert getattr(mesh_dialect, name) is not None and re.search(rf"`@?{name}\b", api), name
    for name in (name for name in vars(limits) if name.startswith("MAX_")):
        assert f"| `{name}` | {getattr(limits, name):,} |" in stated
