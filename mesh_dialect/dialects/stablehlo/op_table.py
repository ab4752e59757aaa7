"""Makes an op class from one row of a table. IRDL would cost more to load and to verify."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Protocol

from xdsl.dialects.builtin import (
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    IntegerAttr,
    IntegerType,
    TensorType,
    i1,
    i64,
)
from xdsl.ir import Attribute, Operation, OpTraits
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import OpTrait, Pure
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.dialects.elements import is_quantized

Count = int | range
"""How many operands, results or regions an op takes."""
ANY = range(2**31)
SOME = range(1, 2**31)

Kinds = Mapping[str, type[Attribute] | tuple[type[Attribute], ...]]
"""The attribute class of each property."""


class Syntax(Protocol):
    """A custom form. One that cannot express every valid op also has `is_lossless(op) -> bool`."""

    def parse(self, cls: type["TableOp"], parser: Parser) -> Operation: ...

    def print(self, op: Operation, printer: Printer) -> None: ...


@lru_cache(maxsize=4096)
def _array(values: tuple[int, ...], element: IntegerType) -> DenseArrayBase:
    return DenseArrayBase.from_list(element, values)


def int_array(values: Iterable[int]) -> DenseArrayBase:
    return _array(tuple(values), i64)


def bool_array(values: Iterable[bool]) -> DenseArrayBase:
    return _array(tuple(map(int, values)), i1)


def _describe(count: Count) -> str:
    return str(count) if isinstance(count, int) else f"at least {count.start}"


class TableOp(Operation):
    counts: ClassVar[tuple[Count, Count, Count]]
    required: ClassVar[Kinds]
    kinds: ClassVar[Kinds]
    tensors_only: ClassVar[bool]
    check: ClassVar[Callable[[Any], None] | None]

    def __post_init__(self) -> None:
        # Custom forms, and older generic ones, write properties among the attributes.
        if self.attributes:
            for name in self.kinds:
                if name in self.attributes and name not in self.properties:
                    self.properties[name] = self.attributes.pop(name)

    def verify_(self) -> None:
        actual = len(self.operands), len(self.results), len(self.regions)
        if actual != self.counts:
            self._verify_counts(actual)
        if self.successors:
            raise VerifyException(f"{self.name} takes no successors")
        if self.properties or self.required:
            self._verify_properties()
        if self.tensors_only:
            for value in (*self.operands, *self.results):
                if type(value.type) is not TensorType:
                    raise VerifyException(f"{self.name} needs ranked tensors, not {value.type}")
        if self.check is not None:
            try:
                self.check()  # pyright: ignore[reportCallIssue]
            except ValueError as error:
                if not self._is_checked_later():
                    raise VerifyException(str(error)) from None

    def _is_checked_later(self) -> bool:
        """An op on quantized tensors is checked once partitioning has given it plain types."""
        is_exempt = self.name != "stablehlo.constant" and "uniform_" not in self.name
        return is_exempt and any(map(is_quantized, (*self.operands, *self.results)))

    def _verify_counts(self, actual: tuple[int, int, int]) -> None:
        nouns = ("operands", "results", "regions")
        for noun, have, want in zip(nouns, actual, self.counts, strict=True):
            if have != want if isinstance(want, int) else have not in want:
                raise VerifyException(f"{self.name} has {have} {noun}, but takes {_describe(want)}")

    def _verify_properties(self) -> None:
        for name in self.required:
            if name not in self.properties:
                raise VerifyException(f"{self.name} needs the property '{name}'")
        for name, value in self.properties.items():
            if name not in self.kinds:
                raise VerifyException(f"{self.name} has no property '{name}'")
            if not isinstance(value, self.kinds[name]) or (
                type(value) is DenseArrayBase and not isinstance(value.elt_type, IntegerType)
            ):
                raise VerifyException(f"{value} is the wrong kind of value for '{name}'")


INT = IntegerAttr
INTS = DenseArrayBase


def define(
    name: str,
    operands: Count,
    syntax: Syntax | None = None,
    check: Callable[[Any], None] | None = None,
    required: Kinds | None = None,
    optional: Kinds | None = None,
    *,
    results: Count = 1,
    regions: Count = 0,
    traits: tuple[OpTrait, ...] = (Pure(),),
    tensors_only: bool = True,
) -> type[TableOp]:
    """`check` runs last, and may raise a ValueError. No `syntax` means generic form."""
    members: dict[str, Any] = {
        "name": name,
        "counts": (operands, results, regions),
        "required": required or {},
        "kinds": {**(required or {}), **(optional or {})},
        "tensors_only": tensors_only,
        "check": check,
        "traits": OpTraits(lambda: traits),
    }
    if syntax is not None:
        members["parse"] = classmethod(syntax.parse)
        members["print"] = lambda op, printer: syntax.print(op, printer)
        if is_lossless := getattr(syntax, "is_lossless", None):
            members["has_custom_form"] = lambda op: is_lossless(op)
    return type(name.partition(".")[2].title().replace("_", "") + "Op", (TableOp,), members)


def pairs_attr(pairs: Sequence[Sequence[int]]) -> Attribute:
    """A `padding` or `source_target_pairs` property."""
    values = [value for pair in pairs for value in pair]
    return DenseIntOrFPElementsAttr.from_list(TensorType(i64, [len(pairs), 2]), values)


def number_attr(value: int) -> Attribute:
    return IntegerAttr(value, i64)
