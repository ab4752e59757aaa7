"""The wrapper, its parsers and its errors. test_op_sharding_jax.py holds it against jaxlib."""

import dataclasses
import pickle
import random
import subprocess
import sys

import pytest

from mesh_dialect import (
    Axis,
    Mesh,
    OpSharding,
    OpShardingProto,
    Sharding,
    ShardingType,
    get_op_sharding,
)

UPPER_HALF = Mesh((2, 2), device_ids=[4, 5, 6, 7], axis_names=("x", "y"))

# As jaxlib 0.10.2 writes them.
TEXT_AND_BYTES = {
    "{replicated}": "",
    "{devices=[2,2]<=[4]}": "08031a0202024a0104520100",
    "{devices=[2,2]0,1,2,3}": "08031a020202220400010203",
    "{devices=[2,2]<=[2,2]T(1,0)}": "08031a0202024a02020252020100",
    "{devices=[2,1,2]<=[4] last_tile_dim_replicate}": "08031a0302010230014a0104520100",
    "{devices=[2,1,2]<=[4] last_tile_dims={unreduced}}": "08031a030201024201064a0104520100",
    "{devices=[2,2,2]<=[2,2,2]T(0,2,1) last_tile_dims={manual, replicated}}": (
        "08031a03020202420204004a030202025203000201"
    ),
    "{maximal device=3}": "0801220103",
    "{{replicated}, {devices=[2]0,1}}": "08022a002a0908031a010222020001",
    "{}": "0802",
    "{manual}": "0804",
    "{unknown shard_as 1}": "080558016001",
    "{unreduced}": "0806",
}


@pytest.mark.parametrize(("text", "data"), TEXT_AND_BYTES.items())
def test_text_and_bytes_convert_into_each_other(text, data):
    assert OpSharding.from_hlo(text).to_bytes().hex() == data
    assert OpSharding.from_bytes(bytes.fromhex(data)).to_hlo() == text


def test_tiles_keep_their_global_devices():
    sharding = get_op_sharding(UPPER_HALF, ("y", None))
    assert sharding.to_hlo() == "{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}"
    assert sharding.global_tile_assignment == (4, 6, 5, 7)
    assert sharding.device_assignment == (4, 5, 6, 7)
    assert sharding.type is ShardingType.OTHER
    assert sharding.tile_assignment_dimensions == (2, 1, 2)
    assert (sharding.iota_reshape_dims, sharding.iota_transpose_perm) == ((2, 2), (1, 0))
    assert sharding.replicate_on_last_tile_dim
    assert OpSharding(sharding.proto, [4, 6, 5, 7]) == sharding
    assert pickle.loads(pickle.dumps(sharding)) == sharding


def test_shardings_without_tiles_keep_their_devices():
    assert get_op_sharding(Mesh([3], [7, 1, 5]), ()).global_tile_assignment == (7, 1, 5)
    single = OpSharding.from_hlo("{maximal device=2}", [7, 1, 5])
    assert (single.global_tile_assignment, single.device_assignment) == ((5,), (7, 1, 5))
    assert single.to_mesh() == (Mesh([1], [5]), Sharding())


def test_tuples_hand_their_devices_to_their_leaves():
    leaves = [get_op_sharding(UPPER_HALF, spec) for spec in [("y", "x"), (), ("x",)]]
    nested = OpSharding.from_leaves([OpSharding.from_leaves(leaves[:2]), leaves[2]])
    assert list(nested.tuple_shardings) == leaves
    with pytest.raises(ValueError, match=r"\[4, 5, 6, 7\] and \[0, 1, 2, 3\]"):
        OpSharding.from_leaves([leaves[0], get_op_sharding(Mesh([4]), ())])


@pytest.mark.parametrize("spec", [(), ("x", "y")])
def test_other_devices_make_another_sharding(spec):
    orders = [[0, 1, 2, 3], [4, 5, 6, 7], [7, 5, 6, 4], [4, 5, 6, 7]]
    assert len({get_op_sharding(Mesh((2, 2), ids, "xy"), spec) for ids in orders}) == 3


def test_equality_sees_through_spellings_but_not_through_a_swap_of_axes():
    read = OpSharding.from_hlo
    assert len({read("{devices=[2,2]<=[2,2]T(1,0)}"), read("{devices=[2,2]0,2,1,3}")}) == 1
    assert read("{devices=[1,2]1,0 last_tile_dim_replicate}") == read("{replicated}", [0, 1])
    assert read("{devices=[2,2]<=[2,2]T(1,0)}") != read("{devices=[2,2]<=[4]}")


def test_it_is_immutable_and_subclasses_add_fields():
    @dataclasses.dataclass(frozen=True)
    class Staged(OpSharding):
        stage: int = 0

    class Named(OpSharding):
        def __init__(self, proto, ids, name):
            super().__init__(proto, ids)
            self.name = name

    staged = Staged.from_hlo("{devices=[2]1,0}", [4, 6], stage=3)
    assert (staged.stage, staged.global_tile_assignment) == (3, (6, 4))
    assert staged != dataclasses.replace(staged, stage=4)
    named = Named(staged.proto, [6, 4], "w")
    assert (named.name, named.device_assignment) == ("w", (4, 6))
    with pytest.raises(AttributeError):
        named.device_assignment = (0, 1)


def test_specs_take_names_numbers_groups_and_parts():
    assert get_op_sharding(UPPER_HALF, ((1, 0), None)) == get_op_sharding(
        UPPER_HALF, [("y", "x")], rank=2
    )
    parts = Sharding([[Axis(0, 2, 4)], [Axis(0, 1, 2)]])
    sharding = get_op_sharding(Mesh([8]), parts, 2)
    assert sharding.to_hlo() == "{devices=[4,2]<=[2,4]T(1,0)}"
    assert sharding.to_sharding(Mesh([8])) == parts
    assert OpSharding(sharding.proto).to_mesh() == (Mesh([2, 4]), Sharding([[1], [0]]))


def test_a_mesh_in_another_order_is_matched_by_global_id():
    transposed = Mesh((2, 2), [4, 6, 5, 7])
    assert get_op_sharding(UPPER_HALF, ("x", None)).to_sharding(transposed) == Sharding([[1]])


def test_metadata_comments_and_unknown_fields_are_skipped():
    text = '{{replicated metadata={{op_name="a}\\""}, {}}}, /*index=1*/ {manual}}'
    assert OpSharding.from_hlo(text).to_hlo() == "{{replicated}, {manual}}"
    unpacked = bytes.fromhex("0803 1802 2001 2000 3a03120161 a00107 ad0100000000")
    assert OpSharding.from_bytes(unpacked).to_hlo() == "{devices=[2]1,0}"


def test_the_core_does_not_import_jax():
    script = (
        "import sys; from mesh_dialect import Mesh, get_op_sharding\n"
        "get_op_sharding(Mesh([2]), (0,)).to_bytes(); print({'jax', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected '{' at column 1, found the end"),
        ("{replicated} x", "expected the end of the text at column 14"),
        ("{sharded}", "found 'sharded'"),
        ("{replicated manual}", "sets type a second time"),
        ("{last_tile_dim_replicate}", "needs devices="),
        ("{maximal}", "names one device, not 0"),
        ("{replicated device=1}", "REPLICATED cannot have tile_assignment_devices"),
        ("{devices=[2,2]0,1,2}", "4 tiles, but 3 devices"),
        ("{devices=[2,2]<=[3]}", "4 tiles, but 3 devices"),
        ("{devices=[2,2]4,5,6,7}", "global ids belong in the device assignment"),
        ("{devices=[2]1,1}", "repeats device 1"),
        ("{devices=[2]0,-1}", "negative id -1"),
        ("{devices=[0]<=[0]}", "must be positive"),
        ("{devices=[4]<=[2,2]T(0,0)}", "not a permutation"),
        ("{devices=[65536,65536]<=[4]}", "the limit is"),
        ("{devices=[" + "9" * 5000 + "]<=[4]}", "an integer of 64 bits"),
        ("{devices=[2]<=[2] last_tile_dims={maximal}}", "manual, unreduced or replicated"),
        ("{devices=[2]<=[2] last_tile_dims={manual, manual}}", "has 2 entries"),
        ("{{devices=[2]<=[2]}, {devices=[4]<=[4]}}", "on 2 and on 4 devices"),
        ("{{devices=[2]<=[2]}, {maximal device=2}}", "a leaf names device 2"),
        ("{" * 100_000, "leaves flat"),
    ],
    ids=lambda value: value[:40],
)
def test_malformed_text_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        OpSharding.from_hlo(text)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("08", "end inside a number"),
        ("08" + "ff" * 11, "longer than ten bytes"),
        ("0809", "9 is not a valid ShardingType"),
        ("00", "invalid field number 0"),
        ("0f", "invalid wire type 7"),
        ("0a00", "field 1 has the wrong wire type"),
        ("1a0502", "5 bytes, but 1 are left"),
        ("0803", "needs tile_assignment_dimensions"),
        ("08031a0102220200014a0102520100", "both as a list and as an iota"),
        ("08022a022a00", "leaves flat"),
        ("7200", "named_sharding"),
    ],
)
def test_malformed_bytes_name_the_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        OpSharding.from_bytes(bytes.fromhex(data))


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: get_op_sharding(UPPER_HALF, ("z",)), "unknown axis 'z'"),
        (lambda: get_op_sharding(UPPER_HALF, ("x", "x")), "axis 0 twice"),
        (lambda: get_op_sharding(UPPER_HALF, "x"), "an entry for each dimension"),
        (lambda: get_op_sharding(UPPER_HALF, (1.5,)), "not 1.5"),
        (lambda: get_op_sharding(UPPER_HALF, ("x", None), 1), "2 entries, but .* rank 1"),
        (lambda: get_op_sharding(UPPER_HALF, Sharding([[0]])), "give rank="),
        (lambda: get_op_sharding(UPPER_HALF, Sharding([], [0], "max"), 1), "a partial sum"),
        (lambda: get_op_sharding(UPPER_HALF, [(Axis.unsplit(3), 0)]), "not contiguous"),
        (lambda: get_op_sharding(Mesh([None]), (0,)), "is not known"),
        (lambda: OpSharding.from_hlo("{devices=[2]<=[2]}", [4, 5, 6]), "needs 2 devices"),
        (lambda: OpSharding.from_hlo("{replicated}", [4, 4]), "repeats device 4"),
        (lambda: OpSharding(OpShardingProto(), [1], device_assignment=[2]), r"tiles on \[2\]"),
        (lambda: OpSharding(OpShardingProto(1, (), (3,)), [7]), "give them all"),
        (lambda: OpSharding("{replicated}"), "message, got str"),
        (lambda: OpSharding.from_hlo("{manual}", [0]).to_mesh(), "it is manual"),
        (lambda: OpSharding.from_hlo("{unknown}", [0]).to_mesh(), "undecided"),
        (lambda: OpSharding.from_hlo("{{replicated}}", [0]).to_mesh(), "it is a tuple"),
        (lambda: OpSharding.from_hlo("{replicated}").to_mesh(), "no devices"),
        (
            lambda: OpSharding.from_hlo("{devices=[4]0,1,3,2}").to_sharding(Mesh([2, 2])),
            "do not follow the mesh's axes",
        ),
        (
            lambda: get_op_sharding(UPPER_HALF, ()).to_sharding(Mesh([4])),
            r"devices \[4, 5, 6, 7\], but the mesh on \[0, 1, 2, 3\]",
        ),
    ],
)
def test_what_has_no_form_says_why(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()


def mutated(generator, seed, alphabet):
    items = list(seed)
    for _ in range(generator.randint(1, 3)):
        at = generator.randint(0, len(items))
        items[at : at + generator.randint(0, 2)] = generator.choices(
            alphabet, k=generator.randint(0, 2)
        )
    return items


def read_or_refuse(read, source):
    """Whatever is read must survive both round trips. Returns whether it was read."""
    try:
        sharding = read(source)
    except ValueError as error:
        assert type(error) is ValueError and str(error)
        return False
    assert OpSharding.from_hlo(sharding.to_hlo()) == sharding
    assert OpSharding.from_bytes(sharding.to_bytes()).proto == sharding.proto
    return True


@pytest.mark.slow
def test_fuzzed_text_gives_a_sharding_or_a_value_error():
    generator = random.Random(0)
    alphabet = [*'{}[](),=<-T0123489 "\\\0é٣', "/*", "metadata={", "manual", " shard_like 2"]
    texts = (
        "".join(mutated(generator, generator.choice(list(TEXT_AND_BYTES)), alphabet))
        for _ in range(20_000)
    )
    assert 200 < sum(read_or_refuse(OpSharding.from_hlo, text) for text in texts) < 19_000


@pytest.mark.slow
def test_fuzzed_bytes_give_a_sharding_or_a_value_error():
    generator = random.Random(0)
    seeds = [bytes.fromhex(data) for data in TEXT_AND_BYTES.values()]
    alphabet = [*range(256), *b"".join(seeds)]
    blobs = (bytes(mutated(generator, generator.choice(seeds), alphabet)) for _ in range(20_000))
    assert 200 < sum(read_or_refuse(OpSharding.from_bytes, blob) for blob in blobs) < 19_000
