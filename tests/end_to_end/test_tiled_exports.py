"""The GPT-2 export, after MLIR's tiling and bufferization, sends what the plain one sends."""

import json

import numpy as np
import pytest
from mlir_tiling import BUFFERIZE, mlir_opt, tiled_throughout
from partitioning import after
from support import shared
from torch_exports import annotated_export

from mesh_dialect import AnnotatePass, PartitionPass, read_module, simulate
from mesh_dialect.passes.buffers import read_tiles_as_tensors

pytestmark = pytest.mark.slow


def with_buffers_at_the_boundary(text):
    """Its arguments are buffers, and its result is stored in one more."""
    main = next(op for op in read_module(text).ops if op.name == "func.func")
    (result,) = main.function_type.outputs
    arguments = [
        f"%a{n}: {str(t).replace('tensor', 'memref')}"
        for n, t in enumerate(main.function_type.inputs)
    ]
    reads = [
        f"%t{n} = bufferization.to_tensor %a{n} restrict : {str(t).replace('tensor', 'memref')} to {t}"
        for n, t in enumerate(main.function_type.inputs)
    ]
    output = str(result).replace("tensor", "memref")
    newline = "\n"
    wrapper = f"""func.func @main({", ".join(arguments)}, %out: {output}) {{
      {newline.join(reads)}
      %r = func.call @model({", ".join(f"%t{n}" for n in range(len(reads)))}) : {main.function_type}
      bufferization.materialize_in_destination %r in writable %out : ({result}, {output}) -> ()
      return
    }}
    func.func private @model("""
    return mlir_opt(text.replace("func.func @main(", wrapper), "--inline")


FORMS = {
    "forall": lambda text: tiled_throughout(text, "forall", 5),
    "for": lambda text: tiled_throughout(text, "for", 5),
    "boundary": with_buffers_at_the_boundary,
    "bufferized": lambda text: mlir_opt(text, BUFFERIZE),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    text, inputs = annotated_export("gpt2", "linalg", (2, 2), folder)
    return folder / "plan.toml", inputs, simulate(after(text, PartitionPass()), "main", inputs)


@pytest.mark.parametrize("form", FORMS)
def test_gpt2_sends_what_the_plain_export_sends(form, plain, tmp_path):
    plan, inputs, wanted = plain
    text = FORMS[form](shared("models/torch_gpt2_linalg.mlir").read_text())
    if form == "boundary":
        names = json.loads(shared("models/torch_arguments.json").read_text())["torch_gpt2"]["names"]
        _, *lines = (
            plan.read_text()
            .replace("[[result]]\nposition = 0", "[[argument]]\nposition = -1")
            .splitlines()
        )
        plan = tmp_path / "plan.toml"
        plan.write_text("\n".join([f"argument_names = {json.dumps([*names, 'out'])}", *lines]))
        inputs = [*inputs, np.zeros_like(wanted.results[0])]
    local = after(text, AnnotatePass(str(plan)), PartitionPass())
    if form in ("for", "forall"):
        assert any(op.name == f"scf.{form}" for op in local.walk())
        read_tiles_as_tensors(local)  # Trip by trip, the simulator would take a minute.
    run = simulate(local, "main", inputs)
    assert (run.collectives, run.bytes_sent) == (wanted.collectives, wanted.bytes_sent)
    np.testing.assert_allclose(run.results[0], wanted.results[0], atol=1e-5)
