"""Calls to MPI, and the private functions and globals that a lowered module gains."""

from collections.abc import Callable, Sequence

from xdsl.dialects import func, llvm, memref
from xdsl.dialects.builtin import IntegerAttr, MemRefType, ModuleOp, TensorType, UnitAttr, i32, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from mesh_dialect.ir.symbols import lookup_function, symbol_names, unused_name
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.mesh_to_mpi.layouts import address_of, buffer_of
from mesh_dialect.passes.mesh_to_mpi.scf_builder import when
from mesh_dialect.rules.local.scalars import INDEX, Index, ScalarBuilder
from mesh_dialect.rules.local.tensors import TensorBuilder

Name = tuple[object, ...]
"""The parts of a symbol's name. They also tell it from every other symbol."""


def c_int(build: ScalarBuilder, number: Index) -> SSAValue:
    return build.scalar(number, i32) if isinstance(number, int) else build.index_cast(number, i32)


def variable(build: ScalarBuilder, element: Attribute) -> SSAValue:
    """Room for one output of an MPI call. It lives until the function returns."""
    return build.value(memref.AllocaOp.get(element, shape=[]))


def load(build: ScalarBuilder, variable: SSAValue) -> SSAValue:
    return build.index_cast(build.value(memref.LoadOp.get(variable, [])))


class Library:
    """Defines each symbol at the end of `module`, when it is first used."""

    def __init__(self, module: ModuleOp, prefix: str) -> None:
        """`prefix` stands before the names of MPI's functions."""
        self._module = module
        self._prefix = prefix
        self._taken = symbol_names(module)
        self._symbols: dict[Name, str] = {}

    def _symbol(self, name: Name, define: Callable[[str], Operation]) -> str:
        if name not in self._symbols:
            self._symbols[name] = symbol = unused_name(".".join(map(str, name)), self._taken)
            self._taken.add(symbol)
            self._module.body.block.add_op(define(symbol))
        return self._symbols[name]

    def helper(
        self,
        build: ScalarBuilder,
        name: Name,
        body: Callable[..., SSAValue | Sequence[SSAValue] | None],
        arguments: Sequence[SSAValue] = (),
        results: Sequence[Attribute] = (INDEX,),
    ) -> Sequence[SSAValue]:
        """Calls the function whose ops `body` emits."""

        def define(symbol: str) -> Operation:
            block = Block(arg_types=[argument.type for argument in arguments])
            with build.inside(block):
                result = body(*block.args)
                build.add(
                    func.ReturnOp(*([result] if isinstance(result, SSAValue) else result or ()))
                )
            function = func.FuncOp(symbol, (block.arg_types, results), Region(block), "private")
            # Inlined, a buffer's last use would be the op that takes its address, not MPI's call.
            function.attributes = {"llvm.linkage": llvm.LinkageAttr("internal")}
            function.attributes["no_inline"] = UnitAttr()
            return function

        return build.add(func.CallOp(self._symbol(name, define), arguments, results)).results

    def _global(self, build: ScalarBuilder, name: Name) -> SSAValue:
        def define(symbol: str) -> Operation:
            return llvm.GlobalOp(i64, symbol, "internal", value=IntegerAttr(0, i64))

        return build.value(llvm.AddressOfOp(self._symbol(name, define), llvm.LLVMPointerType()))

    def global_word(self, build: ScalarBuilder, name: Name) -> SSAValue:
        """The address of a word that is 0 when the process starts."""
        return build.index_cast(build.value(llvm.PtrToIntOp(self._global(build, name))))

    def once(self, build: ScalarBuilder, name: Name, make: Callable[[], Index]) -> SSAValue:
        """The handle, never 0, that the ops of `make` gave when they first ran in this process."""

        def body() -> SSAValue:
            slot = self._global(build, (*name, "handle"))

            def fill() -> None:
                build.add(llvm.StoreOp(build.index_cast(make(), i64), slot))

            stored = build.value(llvm.LoadOp(slot, i64))
            when(build, build.compare("eq", stored, build.scalar(0, i64)), fill)
            return build.index_cast(build.value(llvm.LoadOp(slot, i64)))

        return self.helper(build, name, body)[0]

    def mpi(self, build: TensorBuilder, function: str, *arguments: Index) -> None:
        """A flat tensor or a memref stands for its address. MPI ends the job if a call fails."""
        name = f"{self._prefix}MPI_{function}"
        values = [*map(build.index, arguments)]

        def call(*values: SSAValue) -> None:
            # Only here does a tensor become a buffer. In the caller, CSE would share that buffer
            # with a later call, although bufferization may let an op in between overwrite it.
            buffers = [buffer_of(build, value) if is_tensor(value) else value for value in values]
            plain = [
                address_of(build, value) if isinstance(value.type, MemRefType) else value
                for value in buffers
            ]
            self._declare(name, [value.type for value in plain])
            build.add(func.CallOp(name, plain, [i32]))

        shaped = [value.type for value in values if isinstance(value.type, MemRefType | TensorType)]
        on_heap = [type_.element_type for type_ in shaped if type_.get_num_dims()]
        if on_heap:  # A function of their own keeps them alive for the whole call.
            self.helper(build, (name, on_heap[0]), call, values, ())
        else:
            call(*values)

    def _declare(self, name: str, inputs: Sequence[Attribute]) -> None:
        declaration = func.FuncOp.external(name, inputs, [i32])
        if name not in self._taken:
            self._taken.add(name)
            self._module.body.block.add_op(declaration)
        known = lookup_function(self._module, name)
        if known is None or known.function_type != declaration.function_type:
            raise ValueError(f"the module has an @{name} that is no {declaration.function_type}")
