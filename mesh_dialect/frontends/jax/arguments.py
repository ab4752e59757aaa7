"""The arguments of a call, as static values and a flat list of arrays."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import jax
import jax.core
from jax.ref import AbstractRef


def _type_of(value: Any) -> Any:
    return getattr(value, "aval", None) or jax.typeof(value)


def _is_array(value: Any) -> bool:
    """Not a reference or a token, which can neither be moved nor be described by a shape."""
    aval = _type_of(value)
    return hasattr(aval, "shape") and not isinstance(aval, AbstractRef)


def _describe(value: Any) -> str:
    """A weak type, as of a Python scalar, promotes differently."""
    aval = _type_of(value)
    if not _is_array(value):
        return aval.str_short()
    text = "weakly typed " * aval.weak_type + f"{aval.dtype}[{','.join(map(str, aval.shape))}]"
    return f"{text} with {aval.sharding.spec}" if aval.sharding.spec.unreduced else text


def _committed_sharding(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return None
    is_placed = isinstance(value, jax.ShapeDtypeStruct) or getattr(value, "_committed", False)
    return value.sharding if is_placed else None


def _layout_of(value: Any) -> Any:
    return getattr(getattr(value, "format", None), "layout", None)


def _stand_in(value: Any, sharding: Any) -> Any:
    if not _is_array(value):
        return value
    aval = _type_of(value)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _example(value: Any) -> Any:
    if not _is_array(value):
        return SimpleNamespace(aval=_type_of(value))
    sharding = _committed_sharding(value)
    return _stand_in(value, value.format if sharding and _layout_of(value) else sharding)


def is_same_sharding(first: Any, second: Any, rank: int) -> bool:
    """Up to spelling. The mesh counts, since it is part of an array's type."""
    is_same_mesh = getattr(first, "mesh", None) == getattr(second, "mesh", None)
    return is_same_mesh and first.is_equivalent_to(second, rank)


def _moved(value: Any, wanted: Any) -> Any:
    """JAX itself places an array that is not committed."""
    own = _committed_sharding(value)
    if own is None or wanted is None or not _is_array(value):
        return value
    if value.aval.sharding.spec.unreduced:
        return value
    if not is_same_sharding(own, wanted.sharding, value.ndim):
        value = jax.device_put(value, wanted.sharding)
    return value if _layout_of(value) in (None, wanted.layout) else jax.device_put(value, wanted)


@dataclass(frozen=True)
class Arguments:
    count: int
    """Of the positional ones, static or not."""
    statics: dict[int | str, Any]
    tree: Any
    leaves: list[Any]

    @staticmethod
    def of(jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Arguments":
        info = jitted._jit_info
        places = {n + len(args) if n < 0 else n for n in info.static_argnums}
        statics: dict[int | str, Any] = {n: a for n, a in enumerate(args) if n in places}
        statics |= {name: kwargs[name] for name in info.static_argnames if name in kwargs}
        positional = tuple(a for n, a in enumerate(args) if n not in statics)
        keywords = {name: a for name, a in kwargs.items() if name not in statics}
        leaves, tree = jax.tree.flatten((positional, keywords))
        return Arguments(len(args), statics, tree, leaves)

    def trace(self, jitted: Any) -> Any:
        positional, keywords = self.tree.unflatten(self.leaves)
        rest = iter(positional)
        args = [self.statics[n] if n in self.statics else next(rest) for n in range(self.count)]
        keywords |= {name: value for name, value in self.statics.items() if isinstance(name, str)}
        return jitted.trace(*args, **keywords)

    @property
    def shardings(self) -> list[Any]:
        """None for an array that JAX may place anywhere."""
        return [*map(_committed_sharding, self.leaves)]

    def with_shardings(self, shardings: Iterable[Any]) -> "Arguments":
        """Only to be traced: the arrays have no data."""
        pairs = zip(self.leaves, shardings, strict=True)
        return replace(self, leaves=[_stand_in(leaf, sharding) for leaf, sharding in pairs])

    def as_examples(self) -> "Arguments":
        """Without the data, which we must not keep alive."""
        return replace(self, leaves=[*map(_example, self.leaves)])

    def placed_like(self, examples: "Arguments") -> "Arguments":
        """Only to be traced. A reference stays where it is."""
        pairs = zip(self.leaves, examples.leaves, strict=True)
        return replace(self, leaves=[like if _is_array(own) else own for own, like in pairs])

    def moved_to(self, formats: Sequence[Any]) -> "Arguments":
        """This very object if nothing has to move."""
        leaves = [_moved(*pair) for pair in zip(self.leaves, formats, strict=True)]
        is_same = all(new is old for new, old in zip(leaves, self.leaves, strict=True))
        return self if is_same else replace(self, leaves=leaves)

    @property
    def _structure(self) -> Hashable:
        """With the static values' types, since 1 == 1.0."""
        return self.tree, *((place, type(value), value) for place, value in self.statics.items())

    @property
    def kind(self) -> Hashable:
        """Equal for arguments that differ at most in their data and in where that lies."""
        return self._structure, *map(_describe, self.leaves)

    def require_like(self, examples: "Arguments") -> None:
        if self._structure != examples._structure:
            raise TypeError(
                "the arguments differ from the examples in their structure or in a static value; "
                "call partition_jit again, or without examples"
            )
        for number, (found, wanted) in enumerate(zip(self.leaves, examples.leaves, strict=True)):
            if _describe(found) != _describe(wanted):
                raise TypeError(
                    f"array {number} of the arguments is {_describe(found)}, "
                    f"but the function was partitioned for {_describe(wanted)}"
                )
