"""`mesh-autoshard` on what JAX has lowered."""

from typing import Any

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.passes.autoshard import Found, FoundStages, autoshard_with_stages
from mesh_dialect.passes.autoshard.copies import ModuleCopy
from mesh_dialect.passes.autoshard.recipe_search import Wishes
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.passes.support.importing import convert_annotations
from mesh_dialect.sharding.mesh import Mesh


def search(
    lowered: Any, devices: int, partition: PartitionPass, wishes: Wishes, mesh: Any = None
) -> Found | FoundStages:
    """The program's mesh keeps its shape, since JAX cannot combine arrays on different meshes."""
    module = read_module(lowered.as_text(debug_info=True), "<jax>")
    convert_annotations(make_context(), module)
    main = find_function(module, "main")
    if mesh:  # JAX declares a mesh only if an op or an argument that is read names it.
        ModuleCopy.of(main).declare(Mesh(mesh.axis_sizes, axis_names=map(str, mesh.axis_names)))
    return autoshard_with_stages(main, devices, partition, wishes, is_even=True, keeps_mesh=True)
