"""Running our passes on text, for tests."""

import re
import warnings
from collections import Counter

from mesh_dialect import (
    MeshWarning,
    OptimizeCollectivesPass,
    PartitionPass,
    check,
    print_module,
    read_module,
)
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.verifier import verify_module
from mesh_dialect.passes.registry import PASSES


def after(text, *passes, tolerated=None):
    """The module after the passes, read back from its text. Other warnings than `tolerated` fail."""
    ctx = make_context()
    module = read_module(text, ctx=ctx)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MeshWarning)
        # Generated programs have such ops. test_undone_splits.py says when they are warned of.
        warnings.filterwarnings("ignore", ".* cannot keep dimension ", MeshWarning)
        if tolerated:
            warnings.filterwarnings("ignore", f".*{tolerated}", MeshWarning)
        for each in passes:
            each.apply(ctx, module)
            verify_module(module)
    return read_module(print_module(module))


def staged(text, tolerated="memory limit", **options):
    """The module after the four stages of `mesh-partition`, each of which reads the last's text."""
    for stage in ("sharding-propagation", "mesh-insert-reshards", "mesh-localize"):
        text = print_module(after(text, PASSES[stage]()(**options), tolerated=tolerated))
    return after(text, OptimizeCollectivesPass())


def checked(text, entry="main", inputs=None, mesh_shape=None, notes=None, **options):
    """The run of the partitioned program, which must agree with the original.

    A note that excuses a mismatch fails, unless the regular expression `notes` matches it.
    """
    partitioned = after(text, PartitionPass(**options))
    run = check(read_module(text), partitioned, entry, inputs, mesh_shape=mesh_shape)
    for note in run.notes:
        assert "NaN or infinite" in note or (notes and re.search(notes, note)), note
    return run


def collectives_in(op):
    quiet = ("mesh", "shard", "all_slice", "mesh_shape", "process_multi_index")
    names = (inner.name.split(".") for inner in op.walk())
    return Counter(name[1] for name in names if name[0] == "mesh" and name[1] not in quiet)


def tensor(shape, element="f32"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def resharding(mesh_shape, source, target, shape, element="f32", attributes=""):
    type_ = tensor(shape, element)
    return f"""
mesh.mesh @m(shape = {"x".join(map(str, mesh_shape))}) {attributes}
func.func @main(%x: {type_}) -> {type_} {{
  %0 = mesh.shard %x to <@m, {source}> : {type_}
  %1 = mesh.shard %0 to <@m, {target}> annotate_for_users : {type_}
  return %1 : {type_}
}}"""
