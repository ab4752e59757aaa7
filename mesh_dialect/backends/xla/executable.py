"""A per-device function, compiled by XLA for the devices of a mesh."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, BoolAttr, DictionaryAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.donation import DONOR
from mesh_dialect.backends.stopwatch import Stopwatch
from mesh_dialect.descriptions.elementwise.stablehlo import is_callback
from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.verifier import verify_module
from mesh_dialect.limits import MAX_XLA_CPU_DEVICES
from mesh_dialect.passes.mesh_to_stablehlo.functions import export_entry
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.op_sharding import get_op_sharding

_USUAL_CPU_DEVICES = 8
WARM_UP_CALLS = 10
"""XLA allocates anew in each call. On CPUs the first calls are slow, since the heap still grows."""


def import_jax(devices: int, at: Operation | None = None, is_distributed: bool = False) -> Any:
    """JAX, with enough CPU devices unless the user has chosen how many."""
    try:
        import jax
    except ImportError:
        raise MeshError("the XLA back end needs JAX: pip install 'mesh-opt[jax]'", at) from None
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.jax_num_cpu_devices < 0:  # pyright: ignore[reportAttributeAccessIssue]
        with suppress(RuntimeError):  # JAX has started already.
            count = min(max(devices, _USUAL_CPU_DEVICES), MAX_XLA_CPU_DEVICES)
            jax.config.update("jax_num_cpu_devices", count)
    try:
        if is_distributed:
            jax.distributed.initialize()
        jax.devices()
    except (RuntimeError, ValueError) as error:
        raise MeshError(f"XLA cannot start: {error}", at) from None
    return jax


def local_devices(ids: Sequence[int], at: Operation) -> dict[int, Any]:
    """JAX's devices by their ids, among which are all of `ids`."""
    jax = import_jax(max(ids) + 1, at)
    by_id = {device.id: device for device in jax.local_devices()}
    if missing := [device for device in ids if device not in by_id]:
        raise MeshError(
            f"the mesh needs device {missing[0]}, but XLA has {len(by_id)} on "
            f"{jax.default_backend()}; for CPU devices set JAX_PLATFORMS=cpu and "
            f"JAX_NUM_CPU_DEVICES={max(ids) + 1}",
            at,
        )
    return by_id


@contextmanager
def reporting(verb: str, function: FuncOp) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        raise MeshError(f"XLA cannot {verb} @{function.sym_name.data}: {cause}", function) from None


def _donate(function: FuncOp, donors: Collection[int]) -> None:
    """Only these. XLA takes the attribute for a yes, whatever its value."""
    entries = []
    for number, old in enumerate(function.arg_attrs or [DictionaryAttr({})] * len(function.args)):
        entry = {key: value for key, value in old.data.items() if key != DONOR}
        if number in donors:
            entry[DONOR] = BoolAttr.from_bool(True)
        entries.append(DictionaryAttr(entry))
    function.arg_attrs = ArrayAttr(entries)


class Executable:
    """Replica r runs on the device at position r of the mesh."""

    def __init__(
        self,
        module: ModuleOp,
        entry: str,
        mesh: Mesh,
        devices_by_id: Mapping[int, Any],
        shapes: Sequence[tuple[int, ...]] | None = None,
        donors: Collection[int] | None = None,
    ) -> None:
        """Results may overwrite the arguments `donors`: by default, those that it donates."""
        from jax.extend.backend import get_compile_options

        self._function = find_function(module, entry)
        self.devices = [devices_by_id[id_] for id_ in get_op_sharding(mesh, ()).device_assignment]
        exported = export_entry(module, entry, mesh, shapes, self.devices[0].platform)
        for call in [op for op in exported.walk() if is_callback(op) and not op.results]:
            warn("this callback is skipped, since its Python function is not in the file", call)
            Rewriter.erase_op(call)
        if donors is not None:
            _donate(find_function(exported, "main"), donors)
        verify_module(exported)
        self.text = print_module(exported)
        if "@lapack_" in self.text:
            from jax._src.lax.linalg import initialize_lapack

            # JAX does this while it lowers. Without it, the call crashes the process.
            initialize_lapack()
        assignment = np.array([[device.id] for device in self.devices])
        options = get_compile_options(len(self.devices), 1, assignment)
        with reporting("compile", self._function):
            self.loaded = self.devices[0].client.compile_and_load(self.text, self.devices, options)

    @cached_property
    def _everywhere(self) -> Any:
        """PJRT takes an array's shards as they are, so this need not be true of their values."""
        import jax

        return jax.NamedSharding(jax.sharding.Mesh(np.array(self.devices), ("replica",)), jax.P())

    def start(self, arguments: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Does not wait. `arguments[i][r]` is on replica r's device, and so are the results."""
        import jax

        with reporting("run", self._function):
            arrays = [
                jax.make_array_from_single_device_arrays(shards[0].shape, self._everywhere, shards)
                for shards in map(list, arguments)
            ]
            return self.loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()

    def run_on_tiles(
        self, tiles: Sequence[Sequence[np.ndarray]], stopwatch: Stopwatch | None = None
    ) -> list[list[np.ndarray]]:
        """`tiles[r][i]` is argument i of replica r, and the results are indexed alike."""
        import jax

        with reporting("run", self._function), jax.enable_x64(True):
            # Copies, since XLA may write into a donated argument.
            copies = ([*map(np.array, pieces)] for pieces in zip(*tiles, strict=True))
            arguments = [jax.device_put(pieces, self.devices) for pieces in copies]
            stopwatch = stopwatch or Stopwatch()
            results = stopwatch.run(
                lambda: jax.block_until_ready(self.start(arguments)), warm_up=WARM_UP_CALLS
            )
            return [[np.asarray(shards[r]) for shards in results] for r in range(len(tiles))]
