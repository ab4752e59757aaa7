"""What a bundle of collectives costs, read off the code that `mesh-schedule` emits for it."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Region, SSAValue

from mesh_dialect.analysis.listings import Lister
from mesh_dialect.cost.listing import Listing
from mesh_dialect.cost.sequences import Bundle, BundleFragments
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.rules.local.bundles import Bundled
from mesh_dialect.rules.local.tensors import TensorBuilder
from mesh_dialect.sharding.mesh import Axis, Mesh


def bundle_reader(lister: Lister) -> Callable[[Bundle], BundleFragments]:
    read = cache(partial(_fragments_of, lister))

    def fragments(bundle: Bundle) -> BundleFragments:
        sends = [member.work.send for member in bundle if member.work.send]
        return read(sends[0].mesh, tuple(send.bundling.op for send in sends if send.bundling))

    return fragments


def _fragments_of(lister: Lister, mesh: Mesh, members: Sequence[CollectiveOp]) -> BundleFragments:
    module = ModuleOp([MeshOp(members[0].mesh_name, mesh)])
    bundled = Bundled(members, mesh.group_size(map(Axis, members[0].axes)) or 1)

    def builder(types: Sequence[Attribute]) -> TensorBuilder:
        block = Block(arg_types=types)
        module.body.block.add_op(FuncOp("fragment", (types, ()), Region(block)))
        return TensorBuilder(block)

    def fragment(build: TensorBuilder, result: SSAValue) -> Listing:
        build.add(ReturnOp(result))
        return lister.fragment(build.block, build.block.args)

    build = builder([member.input.type for member in members])
    packed = bundled.send(build, build.block.args)
    sending = fragment(build, packed)
    unpacking = []
    for number in range(len(members)):
        build = builder([packed.type])
        unpacking.append(fragment(build, bundled.unpack(build, number, build.block.args[0])))
    return BundleFragments(sending, unpacking)
