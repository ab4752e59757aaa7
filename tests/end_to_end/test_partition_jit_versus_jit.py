"""All that a caller can observe of `partition_jit`, in each mode, held against `jax.jit`."""

from collections import Counter
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pytest
from jax_support import assert_same_values, jax

from mesh_dialect import MeshError, MeshWarning, PartitionPass, partition_jit

pytestmark = pytest.mark.slow

jnp, P = jax.numpy, jax.P
RNG = np.random.default_rng(0)
A, B, LARGE = (RNG.normal(size=s).astype(np.float32) for s in ((8, 12), (12, 4), (32, 16)))


def on(ids, *spec, kind=jax.sharding.AxisType.Auto):
    devices = np.array([jax.devices()[i] for i in ids])
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("x",), axis_types=(kind,)), P(*spec))


ROWS, COLUMNS = on(range(4), "x"), on(range(4), None, "x")
PLAN = """
mesh = {shape = [4]}
argument = [{name = "a", sharding = [[0]]}, {name = "b", sharding = [[], [0]]}]
"""
MODES = "annotated", "examples", "devices", "nested", "plan", "sub-meshes", "overlapping meshes"
STAGES = {
    "sub-meshes": (on([0, 1], "x"), on([2, 3], None, "x")),
    "overlapping meshes": (on([0, 1], "x"), on([0, 1, 2, 3], None, "x")),
}
RUN_BY_US = "plan", *STAGES


class Case(NamedTuple):
    function: Any
    """Of two matrices, which the mode places, and a third argument."""
    third: Any = lambda: None
    options: dict = {}  # noqa: RUF012


def scanned_keys(a, b, key):
    def step(key, row):
        key, own = jax.random.split(key)
        return key, (own, jax.random.normal(own, (4,)) + row @ b)

    return jax.lax.scan(step, key, a.reshape(2, 4, 12))


def gradient_of_integers(a, b, count):
    return jax.grad(lambda a, n: (a @ b).sum() * n, (0, 1), allow_int=True)(a, count)


CASES = {
    "scalars": Case(
        lambda a, b, s: (a @ b, s[0] + 1, s[1] * 2, ~s[2], s[3] * s[0], s[4] * s[0], s),
        lambda: (1.5, 2, True, 1j, np.float16(2), np.arange(3), jnp.asarray(0.5)),
    ),
    "constant results": Case(
        lambda a, b, _: {"y": a @ b, "rest": (True, 3, 2.5, 2.5, None, (), np.arange(4.0))}
    ),
    "results that repeat": Case(
        lambda a, b, s: (a, b, a, *[a @ b] * 2, s, s), lambda: jnp.arange(3)
    ),
    "keys": Case(
        lambda a, b, k: (jax.random.normal(k[0], (8, 4)) + a @ b, jax.random.split(k[1], 4), k),
        lambda: (jax.random.key(1), jax.random.key(2, impl="rbg")),
    ),
    "keys from a scan": Case(scanned_keys, lambda: jax.random.key(3)),
    "closed-over arrays": Case(
        lambda a, b, _: (a @ b * LARGE[:8, :4].sum(), (a @ b).sum() * LARGE, LARGE)
    ),
    "unused, empty and uneven": Case(
        lambda a, b, s: ((a @ b)[:7, :3], (a @ b)[:0], s[1] + 1, s[2] * 2),
        lambda: (jnp.ones(5), np.ones((0, 3), "f"), jnp.ones((5, 3), jnp.bfloat16)),
    ),
    "static": Case(lambda a, b, n: (a @ b) ** len(n), lambda: "ab", {"static_argnums": -1}),
    "float0": Case(gradient_of_integers, lambda: 3),
    "donated": Case(
        lambda a, b, _: (a - (a @ b) @ b.T, b, (a @ b).sum()), options={"donate_argnums": (0, 1)}
    ),
    "donated in another order": Case(
        lambda a, b, _: (b * (a @ b).sum(), a * 2), options={"donate_argnames": ("a", "b")}
    ),
    "donated in vain": Case(lambda a, b, _: (a @ b).sum(), options={"donate_argnums": 0}),
}
QUICK = "scalars", "results that repeat", "donated"


@contextmanager
def counting():
    """How often XLA compiles and we partition."""
    counts = Counter()

    def listen(event, *_, **__):
        counts["compiled"] += event.endswith("backend_compile_duration")

    def rewrite(self, *args, original=PartitionPass.rewrite):
        counts["partitioned"] += 1
        original(self, *args)

    jax.monitoring.register_event_duration_secs_listener(listen)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PartitionPass, "rewrite", rewrite)
        try:
            yield counts
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)


def data_of(value):
    is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(value) if is_key else value


def arrays_in(tree):
    return [data_of(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def type_of(value):
    aval = jax.typeof(value)
    return isinstance(value, jax.Array), aval.shape, aval.dtype, aval.weak_type


def buffers_of(array):
    return [s.data.unsafe_buffer_pointer() for s in array.addressable_shards if array.size]


def in_mode(mode, jit, case, tmp_path):
    """The function, and what makes its arguments. For `jax.jit` they lie on one mesh."""
    is_ours = jit is partition_jit
    shardings = STAGES[mode] if is_ours and mode in STAGES else (ROWS, COLUMNS)

    def arguments():
        return (*jax.device_put((A.copy(), B.copy()), shardings), case.third())

    def function(a, b, third):  # A new one, so that JAX has nothing cached.
        return case.function(a, b, third)

    if mode == "nested":
        if "static_argnums" in case.options:
            inner = jit(function, in_shardings=shardings, static_argnums=2)
        else:
            inner = jit(function, in_shardings=(*shardings, None))
        return jax.jit(lambda a, b, third: inner(a, b, third), **case.options), arguments
    options = dict(case.options)
    if is_ours and mode == "devices":
        options["devices"] = 4
    if is_ours and mode == "plan":
        options["plan"] = tmp_path / "plan.toml"
        options["plan"].write_text(PLAN)
    examples = arguments() if is_ours and mode == "examples" else ()
    return jit(function, *examples, **options), arguments


class Observed(NamedTuple):
    results: Any
    deleted: list
    counts: list
    """For the first call, and for a second one."""


def observe(function, make_arguments):
    counts = []
    for _ in range(2):
        arguments = make_arguments()
        given = arrays_in(arguments)
        with counting() as own:
            results = jax.block_until_ready(function(*arguments))
        counts.append(+own)
        live = [array for array in (*given, *arrays_in(results)) if not array.is_deleted()]
        buffers = [buffer for array in live for buffer in buffers_of(array)]
        assert len(set(buffers)) == len(buffers), "two arrays share a buffer"
    return Observed(results, [array.is_deleted() for array in given], counts)


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in CASES]
)
def test_a_call_is_like_that_of_jit(name, mode, tmp_path):
    case = CASES[name]
    function, arguments = in_mode(mode, partition_jit, case, tmp_path)
    ours = observe(function, arguments)
    theirs = observe(*in_mode(mode, jax.jit, case, tmp_path))
    assert jax.tree.map(type_of, ours.results) == jax.tree.map(type_of, theirs.results)
    assert_same_values(arrays_in(ours.results), arrays_in(theirs.results))
    assert ours.deleted == theirs.deleted
    assert ours.counts[1] == theirs.counts[1] == {}
    if mode not in RUN_BY_US:
        assert ours.counts[0]["compiled"] == theirs.counts[0]["compiled"]
    if mode != "devices":
        assert ours.counts[0]["partitioned"] == (mode != "examples")
    for own, other in zip(arrays_in(ours.results), arrays_in(theirs.results), strict=True):
        assert isinstance(own.sharding, type(other.sharding)) and own.committed == other.committed
        assert mode in STAGES or own.devices() == other.devices()
    if any(ours.deleted):  # The results take the arguments' places.
        places = {array.shape: array.sharding for array in arguments()[:2]}
        for result in ours.results[:2]:
            assert result.sharding.is_equivalent_to(places[result.shape], 2)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "nested"])
def test_results_feed_the_next_step_without_more_work(mode, tmp_path):
    def step(a, b, state):
        count, key = state
        return a - 0.01 * (a @ b) @ b.T, b * 0.9, (count + 1, jax.random.split(key)[0])

    case = Case(step, lambda: (jnp.zeros((), "i"), jax.random.key(0)), {"donate_argnums": (0, 1)})
    found = []
    for jit in (partition_jit, jax.jit):
        function, arguments = in_mode(mode, jit, case, tmp_path)
        state = function(*arguments())
        with counting() as counts:
            state = function(*function(*state))
        found.append((arrays_in(state), counts))
    (ours, our_counts), (theirs, their_counts) = found
    assert_same_values(ours, theirs)
    assert max(our_counts.values(), default=0) <= their_counts["compiled"]


@pytest.mark.parametrize("mode", MODES)
def test_a_call_sees_cleared_caches_and_a_new_configuration(mode, tmp_path):
    scale = [1.0]

    def scaled(a, b, _):
        is_highest = jax.config.jax_default_matmul_precision == "highest"
        return a @ b * scale[0] + is_highest

    function, arguments = in_mode(mode, partition_jit, Case(scaled), tmp_path)
    function(*arguments())
    with jax.default_matmul_precision("highest"):
        assert_same_values([function(*arguments())], [A @ B + 1])
    scale[0] = 2.0
    assert_same_values([function(*arguments())], [A @ B])
    (jax.clear_caches if mode in ("nested", "examples") else function.clear_cache)()
    assert_same_values([function(*arguments())], [A @ B * 2])


@pytest.mark.parametrize("mode", MODES)
def test_an_array_in_another_layout(mode, tmp_path):
    from jax.experimental.layout import Format, Layout

    function, arguments = in_mode(mode, partition_jit, Case(lambda a, b, _: a @ b), tmp_path)
    a, b, _ = arguments()
    for layout in (Layout((0, 1)), Layout((1, 0))):
        assert_same_values([function(jax.device_put(a, Format(layout, a.sharding)), b, _)], [A @ B])


@pytest.mark.parametrize("mode", MODES)
def test_under_a_mesh_context(mode, tmp_path):
    function, arguments = in_mode(mode, partition_jit, Case(lambda a, b, _: a @ b), tmp_path)
    given = arguments()
    with jax.set_mesh(ROWS.mesh):
        assert_same_values([function(*given)], [A @ B])


@pytest.mark.parametrize("mode", MODES)
def test_a_reference_is_updated_or_refused(mode, tmp_path):
    def accumulate(a, b, total):
        total[...] += a @ b
        return a.sum()

    case = Case(accumulate, lambda: jax.new_ref(jax.device_put(np.ones((8, 4), "f"), ROWS)))
    function, arguments = in_mode(mode, partition_jit, case, tmp_path)
    a, b, total = arguments()
    if mode in ("nested", *RUN_BY_US):
        with pytest.raises(MeshError, match="references"):
            function(a, b, total)
        return
    for _ in range(2):
        function(a, b, total)
    assert_same_values([total[...]], [A @ B * 2 + 1])


@pytest.mark.parametrize("options", [{}, {"devices": 4}])
def test_a_closed_over_reference_is_updated(options):
    total = jax.new_ref(jax.device_put(A.copy(), ROWS))
    function = partition_jit(lambda unused, a: jax.ref.addupdate(total, ..., a), **options)
    for _ in range(2):
        function(B, jax.device_put(A, ROWS))
    assert_same_values([total[...]], [A * 3])


def test_devices_cannot_move_a_reference():
    with pytest.raises(MeshError, match="cannot move a Ref"):
        partition_jit(lambda total, a: total[...] + a, devices=4)(jax.new_ref(jnp.asarray(A)), A)


def test_another_mesh_context_moves_the_work_and_is_compiled_as_often():
    seen = []
    for jit in (partition_jit, jax.jit):
        function = jit(lambda x: jax.lax.with_sharding_constraint(x * 2, P("x")))
        with counting() as counts:
            for ids in ([0, 1], [6, 5], [0, 1]):
                with jax.set_mesh(on(ids).mesh):
                    assert function(A).sharding == on(ids, "x")
        seen.append(counts["compiled"])
    assert seen[0] == seen[1]


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_another_spelling_of_a_sharding_is_compiled_as_often(kind):
    spellings = [on(range(4), *spec, kind=kind) for spec in (("x",), ("x", None), (("x",),))]
    arrays = [jax.device_put(A, sharding) for sharding in spellings]
    seen = []
    for jit in (partition_jit, jax.jit):
        function = jit(lambda x: x * 2)
        with counting() as counts:
            shardings = [function(x).sharding for x in arrays]
        seen.append((shardings, counts["compiled"]))
        assert counts["partitioned"] == (jit is partition_jit)
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    "options", [{"in_shardings": ROWS}, {"out_shardings": ROWS}, {"devices": 4}]
)
def test_a_nested_function_may_close_over_traced_values(options):
    def outer(a, b):
        return partition_jit(lambda x: x @ b + LARGE.sum(), **options)(a)

    result = jax.jit(outer)(A, B)
    assert_same_values([result], [A @ B + LARGE.sum()])
    assert result.devices() == ROWS.device_set


def test_a_nested_function_without_shardings_is_left_to_jax():
    with pytest.warns(MeshWarning, match="left to that function's partitioner"):
        assert_same_values([jax.jit(lambda a, b: partition_jit(lambda x: x @ b)(a))(A, B)], [A @ B])


def test_jaxs_switches_for_debugging():
    seen = []
    function = partition_jit(lambda x: seen.append(x) or jnp.log(x))
    good, bad = jax.device_put((A * A, A), ROWS)
    with jax.disable_jit():
        function(good)
    assert seen[0] is good
    with jax.debug_nans():
        for _ in range(2):  # A first call and a repeated one take different ways.
            with pytest.raises(FloatingPointError):
                function(bad)
            function(good)


def test_donated_weights_of_one_shape_stay_on_their_stages_in_any_order():
    def step(v, w):
        dv, dw = jax.grad(lambda v, w: jnp.tanh(jnp.tanh(LARGE @ v) @ w).sum(), (0, 1))(v, w)
        return dv, w - dw, v - dv

    stages, square = [on([0, 1], "x"), on([2, 3], "x")], LARGE[:16] / 4
    weights = jax.device_put([square.copy(), square.copy()], stages)
    results = partition_jit(step, donate_argnums=(0, 1))(*weights)
    assert_same_values(results, step(square, square))
    assert all(
        r.sharding.is_equivalent_to(s, 2) for r, s in zip(results[:0:-1], stages, strict=True)
    )


def test_devices_follows_the_mesh_context():
    function = partition_jit(lambda x: x * 2, devices=2)
    for ids in ([0, 1], [1, 0]):
        with jax.set_mesh(on(ids).mesh):
            assert function(jax.device_put(A, P("x"))).sharding.mesh == on(ids).mesh


def test_a_tie_in_a_plan_does_not_use_up_an_array_that_is_not_donated(tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN + 'tie = [{argument = "a", result = "*"}]')
    a = jax.device_put(A, ROWS)
    result = partition_jit(lambda a, b: a * b.sum(), plan=tmp_path / "plan.toml")(a, B)
    assert_same_values([result, a], [A * B.sum(), A])


def test_results_that_jax_cannot_state_cost_no_second_partitioning():
    def uneven(x):
        return jax.lax.with_sharding_constraint(x[:7], ROWS), x.T @ x, x.reshape(2, 48)

    x = jax.device_put(A, ROWS)
    with counting() as counts:
        results = partition_jit(uneven)(x)
    assert_same_values(results, [A[:7], A.T @ A, A.reshape(2, 48)])
    assert counts["partitioned"] == 1
