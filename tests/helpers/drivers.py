"""Programs on several meshes, for tests."""

import math

import numpy as np
from hypothesis import strategies as st
from partitioning import tensor
from support import DATA
from transfer_writing import emit_transfer
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from mesh_dialect import Axis, Mesh, Sharding, print_module, read_module
from mesh_dialect.backends.choice import backend_named
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.interface import GlobalTensor, Interface, write_interface
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.runtime.inputs import prepared_inputs
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles, join_results
from mesh_dialect.sharding.tiles import local_shape

TWO_STAGES = DATA / "two_stages.mlir"


def two_stages_case():
    """The inputs of `TWO_STAGES`, and its results by NumPy."""
    rng = np.random.default_rng(0)
    x, w, v = (rng.standard_normal(s).astype(np.float32) for s in ((3, 5, 6), (6, 4), (4, 3)))
    y = (np.tanh(x @ w) @ v).sum(0) * 0.5
    return [x, w, v, np.float32(0.5)], [y, y, y[0, 0]]


def run_on(backend, module, inputs):
    """The global results of @main."""
    program = Program(module, "main")
    tiles = Tiles(program, prepared_inputs(program, inputs))
    return join_results(program, backend_named(backend)(module, "main", program.mesh, tiles))


def moving(cases, element="f32", machine=None):
    """A driver that moves argument i as `cases[i]` says: two meshes with shardings, and a shape."""
    module, body = read_module("module {}"), Block()
    results, ends = [], []
    for i, (here, source, there, target, shape) in enumerate(cases):
        module.body.block.add_ops([MeshOp(f"from{i}", here), MeshOp(f"to{i}", there)])
        type_ = tensor(local_shape(here, source, shape), element)
        declared = read_module(f"func.func private @f({type_})").body.block.first_op
        tile = body.insert_arg(declared.function_type.inputs.data[0], i)
        old, new = Placement(f"from{i}", source), Placement(f"to{i}", target)
        results.append(emit_transfer(body, tile, shape, old, new, module=module, machine=machine))
        ends.append((GlobalTensor(shape, old), GlobalTensor(shape, new)))
    body.add_op(ReturnOp(*results))
    main = FuncOp("main", (body.arg_types, [result.type for result in results]), Region(body))
    meshes = tuple(end.placement.mesh for pair in ends for end in pair)
    write_interface(main, Interface(meshes, *zip(*ends, strict=True)))
    module.body.block.add_op(main)
    return read_module(print_module(module))


def counting(shape, dtype=np.float32):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


@st.composite
def _placed(draw, shape, devices, partial):
    shapes = [(1,), (2,), (3,), (4,), (2, 2), (1, 3), (6,), (2, 3), (4, 2), (2, 2, 2)]
    grid = draw(st.sampled_from([each for each in shapes if math.prod(each) <= devices]))
    mesh = Mesh(grid, draw(st.permutations(range(devices)))[: math.prod(grid)])
    axes = []
    for number, size in enumerate(grid):
        is_cut = size in (4, 6) and draw(st.booleans())
        axes += [Axis(number, 1, 2), Axis(number, 2, size // 2)] if is_cut else [Axis(number)]
    # The last two roles are replicated and partial.
    roles = [[] for _ in range(len(shape) + 2)]
    for axis in draw(st.permutations(axes)):
        roles[draw(st.integers(0, len(shape) + partial))].append(axis)
    for split, size in zip(roles, shape, strict=False):
        if split and size and size % (2 * mesh.group_size(split)) == 0 and draw(st.booleans()):
            split.insert(0, Axis.unsplit(2))
    return mesh, Sharding(roles[:-2], roles[-1])


@st.composite
def moves(draw, devices=12, partial=True):
    """A case for `moving`."""
    shape = tuple(draw(st.lists(st.sampled_from([4, 1, 2, 3, 5, 7, 8, 12, 0]), max_size=3)))
    return *draw(_placed(shape, devices, partial)), *draw(_placed(shape, devices, partial)), shape


AWKWARD_MOVES = [
    # Uneven tiles, onto other devices in another order.
    (Mesh([2], [0, 1]), Sharding([[0]]), Mesh([2], [3, 2]), Sharding([[], [0]]), (5, 7)),
    # Relayed among three replicas, in columns that are not contiguous.
    (Mesh([1], [3]), Sharding(), Mesh([3], [0, 1, 2]), Sharding(), (2, 9)),
    # Overlapping devices, parts of an axis and an unsplit factor.
    (
        Mesh([4]),
        Sharding([[Axis.unsplit(2), Axis(0, 2, 2)]]),
        Mesh([3], [2, 0, 3]),
        Sharding([[0]]),
        (8, 3),
    ),
    (Mesh([2], [1, 2]), Sharding([], [0]), Mesh([2], [3, 0]), Sharding(), (6, 2)),
    (Mesh([2], [0, 1]), Sharding(), Mesh([2], [2, 3]), Sharding(), ()),
    # Whole tiles, and tiles that hold only padding.
    (Mesh([2], [0, 1]), Sharding([[0]]), Mesh([2], [2, 3]), Sharding([[0]]), (300, 500)),
    (Mesh([3], [0, 1, 2]), Sharding([[0]]), Mesh([4], [3, 2, 1, 0]), Sharding([[0]]), (2,)),
    (Mesh([1], [0]), Sharding(), Mesh([1], [1]), Sharding(), (0, 3)),
]
