"""`add_mesh`, `annotate`, a plan as a value, and the public op classes."""

import pytest
from partitioning import after, collectives_in
from xdsl.context import Context

import mesh_dialect
from mesh_dialect import (
    AnnotatePass,
    Mesh,
    MeshDialect,
    MeshError,
    PartitionPass,
    Sharding,
    add_mesh,
    annotate,
    check,
    print_module,
    read_module,
)

TEXT = """func.func @main(%x: tensor<8x6xf32>, %n: index) -> (tensor<8x6xf32>, tensor<8x6xf32>) {
  %y = math.exp %x : tensor<8x6xf32>
  %z = arith.negf %y : tensor<8x6xf32>
  return %y, %z : tensor<8x6xf32>, tensor<8x6xf32>
}"""
MESH = Mesh([4, 2], [7, 6, 5, 4, 3, 2, 1, 0], ["data", "model"])


def with_mesh():
    module = read_module(TEXT)
    (main,) = module.ops
    add_mesh(module, "m", MESH)
    return module, main


def test_values_and_single_uses_are_annotated():
    module, main = with_mesh()
    exp, _, end = main.body.ops
    annotate(main.args[0], "m", ["data", "model"])
    y = annotate(exp.results[0], "m", Sharding([[0], [1]]))
    annotate(y, "m", [(0,)], user=end)
    assert "<@m, [[0]]> annotate_for_users" in print_module(module)
    partitioned = after(print_module(module), PartitionPass())
    assert collectives_in(partitioned) == {"all_gather": 1}
    assert "-> (tensor<2x6xf32>, tensor<2x3xf32>)" in print_module(partitioned)
    check(module, partitioned, "main")


@pytest.mark.parametrize(
    ("argument", "mesh", "sharding", "message"),
    [
        (0, "other", [0], "@other"),
        (0, "m", ["batch"], "batch"),
        (0, "m", [0, 0], "twice"),
        (0, "m", [[], [], 0], "rank 2"),
        (1, "m", [], "index"),
    ],
)
def test_a_bad_annotation_changes_nothing(argument, mesh, sharding, message):
    module, main = with_mesh()
    before = print_module(module)
    with pytest.raises(MeshError, match=message):
        annotate(main.args[argument], mesh, sharding)
    assert print_module(module) == before


def test_the_user_must_use_the_value():
    _, main = with_mesh()
    with pytest.raises(MeshError, match="does not use"):
        annotate(main.args[0], "m", [0], user=main.get_return_op())


def test_a_mesh_is_declared_once():
    module, _ = with_mesh()
    add_mesh(module, "m", MESH)
    assert print_module(module).count("mesh.mesh") == 1
    for name in ("m", "main"):
        with pytest.raises(MeshError, match=f"another @{name}"):
            add_mesh(module, name, Mesh([2]))


def test_a_plan_as_a_value_does_what_its_file_does(tmp_path):
    (file := tmp_path / "plan.toml").write_text("""
        mesh = {shape = [4, 2], device_ids = [7, 6, 5, 4, 3, 2, 1, 0], axis_names = ["data", "model"]}
        argument = [{name = "x", sharding = ["data"]}]
        result = [{position = 1, sharding = [[], [1, 0]]}]""")
    plan = {
        "mesh": MESH,
        "argument": ({"name": "x", "sharding": ("data",)},),
        "result": [{"position": 1, "sharding": Sharding([[], [1, 0]])}],
    }
    from_value, from_file = (print_module(after(TEXT, AnnotatePass(p))) for p in (plan, file))
    assert from_value == from_file and from_value.count("mesh.shard") == 2


def test_an_error_in_a_plan_names_its_table():
    plan = {"mesh": MESH, "argument": [{"name": "x", "sharding": [0]}, {"nmae": "x"}]}
    with pytest.raises(MeshError, match=r"plan\['argument'\]\[1\].*unknown key 'nmae'"):
        AnnotatePass(plan).apply(Context(), read_module(TEXT))


def test_every_op_class_is_public():
    for op in MeshDialect.operations:
        assert getattr(mesh_dialect, op.__name__) is op
