import pytest
from partitioning import after

from mesh_dialect import AnnotatePass, MeshError
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import meshes_of

LAYERS = [0, 1, 10, 2, 3]
ARGUMENTS = ", ".join(f'%w{n}: tensor<4x6xf32> loc("state[0].h.{n}.fc1")' for n in LAYERS)
PROGRAM = f"func.func @main({ARGUMENTS}, %x: tensor<4x6xf32>) {{ return }}"
MESH = '[mesh]\nshape = [3, 2]\naxis_names = ["model", "pp"]\nstage_axis = "pp"\n'
EVERY_LAYER = '[[argument]]\nname = "*.h.#.*"\n'


def annotated(plan, tmp_path):
    (path := tmp_path / "plan.toml").write_text(plan)
    return after(PROGRAM, AnnotatePass(str(path)))


def placements(module):
    ops = (op for op in module.walk() if isinstance(op, ShardOp))
    return [str(op.placement) + "?" * bool(op.open_dimensions) for op in ops]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('mesh = "pp*"', "00101"),
        ('mesh = "pp*"\nlayers = [1, 4]', "01111"),
        ('mesh = ["pp0", "pp1", "pp0", "pp1"]', "00110"),
        ('mesh = "pp1"', "11111"),
    ],
)
def test_layers_are_dealt_out_by_their_numbers(keys, expected, tmp_path):
    module = annotated(MESH + EVERY_LAYER + keys, tmp_path)
    assert placements(module) == [f"<@pp{stage}, [[]]>?" for stage in expected]
    assert {name: tuple(mesh.devices) for name, mesh in meshes_of(module).items()} == {
        "pp0": (0, 2, 4),
        "pp1": (1, 3, 5),
    }


def test_meshes_and_shardings_are_chosen_apart(tmp_path):
    plan = """
    mesh = {shape = [2, 3], axis_names = ["x", "y"]}
    sub_mesh = [
      {name = "row", shape = [1, 2], offsets = [1, 1]},
      {name = "pair", shape = 2, device_ids = [7, 0], axis_names = "y"},
    ]
    argument = [
      {name = "w1*", sharding = [[], "y"]},
      {name = "w1", mesh = "pair"},
      {name = "x", mesh = "mesh", sharding = ["x"]},
      {name = "w1*", mesh = "row"},
    ]"""
    module = annotated(plan, tmp_path)
    assert placements(module) == ["<@pair, [[], [0]]>", "<@row, [[], [1]]>", "<@mesh, [[0]]>"]
    assert tuple(meshes_of(module)["row"].devices) == (4, 5)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (MESH + EVERY_LAYER + 'mesh = "stage*"', "5:1: .*matches none of the sub-meshes pp0, pp1"),
        (MESH + '[[argument]]\nname = "w*"\nmesh = "pp*"', "put `#` for their number"),
        (MESH + '[[argument]]\nname = "x#"\nmesh = "pp*"', "no argument with a number at `#`"),
        (MESH + EVERY_LAYER + 'mesh = "pp*"\nlayers = [1, 2]', "adds up to 3, but there are 5"),
        (MESH + EVERY_LAYER + 'mesh = "pp*"\nlayers = [5]', "a count for each of the entry's 2"),
        (MESH + '[[argument]]\nname = "x"\nsharding = []', "no entry gives it a `mesh`"),
        (MESH + '[[argument]]\nname = "x"\nmesh = "pp0"\nsharding = ["pp"]', r"5 \(x\): .*pp"),
        (MESH + '[[sub_mesh]]\nname = "pp0"\nshape = 1\ndevice_ids = 0', "two meshes have the"),
        ('[[sub_mesh]]\nname = "a"\nshape = 1', "needs a `name`, a `shape`, and `device_ids`"),
        ('[[sub_mesh]]\nname = "a"\nshape = 1\noffsets = 0', "the plan has none"),
        ('[mesh]\nshape = 2\n[[argument]]\nname = "x"\nmesh = "a"', "`mesh` needs sub-meshes"),
    ],
)
def test_bad_plans(plan, message, tmp_path):
    with pytest.raises(MeshError, match=message):
        annotated(plan, tmp_path)
