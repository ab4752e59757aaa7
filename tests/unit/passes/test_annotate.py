import pytest
from partitioning import after, checked

from mesh_dialect import AnnotatePass, MeshError, PartitionPass, print_module
from mesh_dialect.ir.shard_op import ShardOp

PROGRAM = """
func.func @main(%w_1: tensor<4x6xf32>, %w_2: tensor<4x6xf32> loc("params['b']"), %n: index)
    -> (tensor<4x6xf32> {jax.result_info = "loss"}) {
  %0 = arith.addf %w_1, %w_2 : tensor<4x6xf32>
  return %0 : tensor<4x6xf32>
}"""
MESH = '[mesh]\nshape = [2, 3]\naxis_names = ["x", "y"]\n'


def annotations(plan, tmp_path):
    (path := tmp_path / "plan.toml").write_text(plan, encoding="utf-8")
    module = after(PROGRAM, AnnotatePass(str(path)))
    return [str(op.placement.sharding) for op in module.walk() if isinstance(op, ShardOp)]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (
            '[[argument]]\nname = "w_1"\nsharding = ["y"]\n[[argument]]\nname = "*"\nsharding = []',
            ["[[1]]", "[[]]"],
        ),
        ("[[argument]]\nname = \"params['b']\"\nsharding = [[], [1, 0]]", ["[[], [1, 0]]"]),
        ('[[argument]]\nposition = 0\nsharding = "[[*2, 0]]"', ["[[*2, 0]]"]),
        (
            '[[result]]\nname = "loss"\nsharding = []\npartial = "x"\nkind = "max"',
            ["[[]], partial = max[0]"],
        ),
    ],
)
def test_choosing_by_name_and_position(entries, expected, tmp_path):
    assert annotations("\ufeff" + (MESH + entries).replace("\n", "\r\n"), tmp_path) == expected


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            '[[argument]]\nname = "bias*"\nsharding = []',
            r"4:1: error: the pattern 'bias\*' matches no argument",
        ),
        ("[[argument]]\nposition = 7\nsharding = []", "4:1: error: there is no argument 7"),
        ("[[argument]]\nposition = 2\nsharding = []", "argument 2 is index, not a tensor"),
        ('[[argument]]\nposition = 0\nsharding = ["z"]', "unknown axis 'z'"),
        ('[[result]]\nposition = 0\nsharding = [[], [], "x"]', r"result 0 \(loss\): .* has rank 2"),
        ("[[argument]]\nposition = 0\nshardings = []", "unknown key 'shardings'"),
        ("[[argument]]\nposition = = 0", "5:12: error: Invalid value"),
        ("", "no ..argument.. and no ..result"),
    ],
)
def test_a_bad_plan_names_its_line(entries, message, tmp_path):
    with pytest.raises(MeshError, match=message):
        annotations(MESH + entries, tmp_path)


ENTRY = "[[argument]]\nposition = 0\nsharding = ['x']\n"
DIGITS, HEX = "9" * 5000, "0x" + "f" * 5000


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (f"device_ids = [0, 1, 2, 3, 4, {2**70}]", "1:1: .*`device_ids` .* 64 bits"),
        (f"bandwidths = [1, {10**400}]", "1:1: .*`bandwidths` .* 64 bits"),
        ("bandwidths = [1, 1e-320]", "1:1: .*bandwidths must lie within 1e-30 and 1e.30"),
        ("bandwidths = [1, 1e308]", "1:1: .*bandwidths must lie within"),
        ("bandwidths = [1, 1]\nlatencies = [0, 1e308]", "1:1: .*latencies must be at most"),
        (f"\n\nlatencies = [\n{DIGITS}]", "7:1: error: a number has too many digits"),
        ("\nlatencies = " + "[" * 20000, "5:1: error: values are nested too deeply"),
        ("latencies = " + "{a = " * 20000, "4:1: error: values are nested too deeply"),
        (f"[[result]]\nposition = {HEX}", "4:1: .*`position` .* 64 bits"),
        (f"[[result]]\nposition = 0\nsharding = [{HEX}]", "4:1: .*`sharding` .* 64 bits"),
        (f"[[result]]\nposition = 0\nsharding = '[[*{2**70}, 0]]'", "4:1: .* 64 bits"),
        (f"[[result]]\nposition = 0\nsharding = '[[{DIGITS}]]'", "4:1: .* 64 bits"),
        (f"[[result]]\nposition = 0\nsharding = '[[{HEX}]]'", "4:1: .* 64 bits"),
        ("[[result]]\nposition = 0\nsharding = [[[[0]]]]", "4:1: .*whole numbers or strings"),
    ],
    ids=lambda text: text[:30],
)
def test_an_absurd_plan_is_refused_with_its_cause(lines, message, tmp_path):
    with pytest.raises(MeshError, match=message):
        annotations(f"{MESH}{lines}\n{ENTRY}", tmp_path)


@pytest.mark.parametrize(("text", "cause"), [(DIGITS, "digits"), ("[" * 99999, "nested")], ids=len)
def test_an_absurd_file_of_names_is_refused(text, cause, tmp_path):
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(MeshError, match=f"names.json is not JSON .* {cause}"):
        annotations("argument_names = {file = 'names.json'}\n" + MESH + ENTRY, tmp_path)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("(shape = 2) {bandwidths = array<f64: 1.0e-320>}", "bandwidths must lie within"),
        ("(shape = 2) {bandwidths = array<f64: 1.0>, latencies = array<f64: 1.0e308>}", "at most"),
        (f"(shape = 2) {{device_ids = array<ui64: 0, {2**63}>}}", "64 bits"),
        (f"(shape = {DIGITS})", "at most 4300 digits"),
    ],
    ids=lambda text: text[:40],
)
def test_an_absurd_mesh_is_refused_in_a_program_too(mesh, message):
    with pytest.raises(MeshError, match=rf"<input>:1:\d+: error: .*{message}"):
        after(f"mesh.mesh @m{mesh}")


@pytest.mark.parametrize("latency", [0, 1e-320, 1e30])
@pytest.mark.parametrize("bandwidths", ["1e-30, 1e30", "1e30, 1e30", "1e-30, 1e-30"])
def test_the_most_extreme_links_that_are_allowed_still_partition(bandwidths, latency, tmp_path):
    links = f"bandwidths = [{bandwidths}]\nlatencies = [{latency}, 0]\n"
    result = "[[result]]\nposition = 0\nsharding = [[], ['y', 'x']]"
    (path := tmp_path / "plan.toml").write_text(MESH + links + ENTRY + result)
    checked(print_module(after(PROGRAM, AnnotatePass(str(path)))))


def test_a_tied_result_leaves_as_its_argument_came(tmp_path):
    entries = '[[argument]]\nname = "w_1"\nsharding = ["x"]\n[[argument]]\nposition = 1\n'
    entries += 'sharding = [[], "y"]\n[[tie]]\nargument = 1\nresult = "loss"'
    (path := tmp_path / "plan.toml").write_text(MESH + entries)
    text = print_module(after(PROGRAM, AnnotatePass(str(path)), PartitionPass()))
    assert "-> (tensor<4x2xf32> {jax.result_info" in text


def test_ties_need_no_mesh(tmp_path):
    (path := tmp_path / "plan.toml").write_text('[[tie]]\nargument = "w_1"\nresult = -1')
    text = print_module(after(PROGRAM, AnnotatePass(str(path))))
    assert "{tf.aliasing_output = 0 : i32}" in text and "mesh.mesh" not in text


@pytest.mark.parametrize(
    ("ties", "message"),
    [
        ('argument = "*"\nresult = 0', "1:1: error: the tie has 2 arguments, but 1 results"),
        ("argument = [0, 1]\nresult = [0, 0]", "argument 0 is already tied to result 0"),
        ("argument = 0", "needs an `argument` and a `result`"),
    ],
)
def test_a_bad_tie(ties, message, tmp_path):
    with pytest.raises(MeshError, match=message):
        annotations("[[tie]]\n" + ties, tmp_path)
