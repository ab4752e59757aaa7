"""xDSL's parser with exact constants, all of MLIR's locations, limits and caches."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, TypeVar, cast

from xdsl.context import Context
from xdsl.dialects.builtin import (
    UNKNOWN_LOC,
    AnyFloat,
    ArrayAttr,
    BytesAttr,
    CallSiteLoc,
    ComplexType,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    FileLineColLoc,
    FloatAttr,
    FusedLoc,
    IndexType,
    IntAttr,
    IntegerAttr,
    IntegerType,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    TensorType,
    f64,
    i64,
)
from xdsl.ir import Attribute, TypeAttribute
from xdsl.parser import Parser
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRTokenKind as Kind

from mesh_dialect import limits
from mesh_dialect.dialects.dense import float_attr, from_bytes
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.resources import blob_size, store_blob
from mesh_dialect.dialects.text import literals
from mesh_dialect.dialects.text.lexer import STRING, SUFFIX_ID, FastLexer, FastToken

T = TypeVar("T")

_SIMPLE_TENSOR = re.compile(r"tensor<[\w?*]*+>")
# Attributes whose end shows without parsing them, and that use no alias.
_SELF_CONTAINED = re.compile(
    r"(?:array|#[\w.]++)<[^<>#!\n]{0,300}+>"
    r"|affine_map<[^<>\n]{0,300}+>[^<>\n]{0,300}+>"
    r"|dense<[^<>\n]{0,100}+> : tensor<\w*+>"
)
_METADATA = re.compile(STRING + r"|//[^\n]*+|(\{-#)")
_LOCATION_ALIAS = re.compile(STRING + rf"|//[^\n]*+|(#{SUFFIX_ID})\s*+=\s*+loc\b")
_BLOB = re.compile(r"0x[0-9a-fA-F]{8,}+")
_NUMBERS = (Kind.INTEGER_LIT, Kind.FLOAT_LIT)


class AttributeParser(Parser):
    """Reads nothing until `seek` says where to start."""

    def __init__(self, ctx: Context, text: str, name: str) -> None:
        super().__init__(ctx, "", name)
        self.text = text
        self.fast_lexer = FastLexer(Input(text, name))
        self.state: Any = self._parser_state
        self.state.lexer = self.fast_lexer
        self.state.current_token = FastToken(Kind.EOF, "", 0, 0, self.fast_lexer.input)
        self._types: dict[str, TypeAttribute] = {}
        self._attributes: dict[str, Attribute] = {}
        self._depth = 0
        self._deepest = 0
        self._expansion = 0
        # The nesting depth and the length of each alias when it is written out in full.
        self._alias_extent: dict[str, tuple[int, int]] = {}
        # Where each definition that was read ahead of its turn starts and ends.
        self._read_ahead: dict[int, int] = {}
        self._seen_location_aliases = False
        self._blobs: dict[str, str] | None = None
        self._handles: dict[str, str] = {}

    # Tokens. These do what xDSL's do, in fewer calls.

    @property
    def pos(self) -> int:
        return self.state.current_token.start

    def _consume_token(self, expected_kind: Kind | None = None) -> FastToken:
        token = self.state.current_token
        self.state.current_token = self.fast_lexer.lex()
        return token

    def _parse_optional_token(self, expected_kind: Kind) -> FastToken | None:
        token = self.state.current_token
        if token.kind is not expected_kind:
            return None
        self.state.current_token = self.fast_lexer.lex()
        return token

    def parse_optional_characters(self, text: str) -> Any:
        if self.state.current_token.text != text:
            return None
        self.state.current_token = self.fast_lexer.lex()
        return text

    parse_optional_punctuation = parse_optional_characters  # pyright: ignore
    parse_optional_keyword = parse_optional_characters  # pyright: ignore

    def parse_characters(self, text: str, context_msg: str = "") -> Any:
        if self.state.current_token.text != text:
            self.raise_error(f"expected '{text}'{context_msg}")
        self.state.current_token = self.fast_lexer.lex()
        return text

    parse_punctuation = parse_characters  # pyright: ignore

    def seek(self, position: int) -> None:
        self.fast_lexer.pos = position
        self.state.current_token = self.fast_lexer.lex()

    def nested(self, parse: Callable[..., T], *arguments: Any) -> T:
        self._reach(self._depth + 1)
        self._depth += 1
        try:
            return parse(*arguments)
        finally:
            self._depth -= 1

    def _reach(self, depth: int) -> None:
        if depth > self._deepest:
            self._deepest = depth
            if depth > limits.MAX_NESTING_DEPTH:
                self.raise_error(
                    f"this is nested more than {limits.MAX_NESTING_DEPTH} deep, the limit"
                )

    @contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.raise_error(str(error), position)

    # Types and attributes, cached by their text.

    def parse_optional_type(self) -> TypeAttribute | None:
        token = self.state.current_token
        if token.text != "tensor" or not (match := _SIMPLE_TENSOR.match(self.text, token.start)):
            if (scalar := self._types.get(token.text)) is not None:
                self._consume_token()
                return scalar
            type_ = self.nested(super().parse_optional_type)
            if isinstance(type_, IntegerType | IndexType | AnyFloat) and token.text[0] != "!":
                self._types[token.text] = type_
            return type_
        if (type_ := self._types.get(match[0])) is not None:
            self.seek(match.end())
            return type_
        type_ = self._types[match[0]] = cast(TypeAttribute, super().parse_optional_type())
        return type_

    def _parse_tensor_attrs(self) -> Any:
        start = self.pos
        type_ = super()._parse_tensor_attrs()
        if isinstance(type_, TensorType) and any(size >= 2**63 for size in type_.get_shape()):
            self.raise_error("a dimension's size must be below 2^63", start)
        return type_

    def parse_optional_attribute(self) -> Attribute | None:
        token = self.state.current_token
        if token.text == "tensor":
            return self.parse_optional_type()
        match = _SELF_CONTAINED.match(self.text, token.start)
        if match and (attr := self._attributes.get(match[0])) is not None:
            self.seek(match.end())
            return attr
        attr = self.nested(super().parse_optional_attribute)
        if match and attr is not None and self.ended_at(match.end()):
            self._attributes[match[0]] = attr
        return attr

    def ended_at(self, position: int) -> bool:
        """Whether only white space lies between `position` and the current token."""
        return position <= self.pos and not self.text[position : self.pos].strip()

    # Aliases.

    def _parse_alias_def(self) -> None:
        start, name = self.pos, self.state.current_token.text
        if self.skip_read_ahead():
            return
        outer = self._depth, self._deepest, self._expansion
        self._depth = self._deepest = self._expansion = 0
        super()._parse_alias_def()
        if self._expansion > limits.MAX_ALIAS_EXPANSION:
            self.raise_error(
                f"the aliases inside {name} expand to more than "
                f"{limits.MAX_ALIAS_EXPANSION} characters, the limit",
                start,
            )
        self._alias_extent[name] = (self._deepest, self._expansion + self.pos - start)
        self._depth, self._deepest, self._expansion = outer

    def _parse_extended_type_or_attribute(
        self, attr_or_dialect_name: str, is_type: bool = True
    ) -> Any:
        if extent := self._alias_extent.get("#!"[is_type] + attr_or_dialect_name):
            self._use_alias(extent)
        return super()._parse_extended_type_or_attribute(attr_or_dialect_name, is_type)

    def _use_alias(self, extent: tuple[int, int]) -> None:
        # An alias stands for its definition, so the level that it occupies counts once.
        self._reach(self._depth + extent[0] - 2)
        self._expansion += extent[1]

    def _read_all_ahead(self, pattern: re.Pattern[str], parse: Callable[[], None]) -> None:
        here = self.pos
        for match in pattern.finditer(self.text, here):
            if match[1]:
                self.seek(match.start())
                parse()
                self._read_ahead[match.start()] = self.pos
        self.seek(here)

    def skip_read_ahead(self) -> bool:
        if (end := self._read_ahead.get(self.pos)) is not None:
            self.seek(end)
        return end is not None

    # Locations.

    def parse_optional_location(self) -> LocationAttr | None:
        if not self.parse_optional_characters("loc"):
            return None
        self.parse_characters("(")
        location = self._parse_location()
        self.parse_characters(")")
        return location

    def _parse_location(self) -> LocationAttr:
        return self.nested(self._parse_one_location)

    def _parse_one_location(self) -> LocationAttr:
        token = self.state.current_token
        if token.kind is Kind.HASH_IDENT:
            if token.text not in self.attribute_aliases and not self._seen_location_aliases:
                self._seen_location_aliases = True
                self._read_all_ahead(_LOCATION_ALIAS, self._parse_alias_def)
            location = self.attribute_aliases.get(token.text)
            if not isinstance(location, LocationAttr):
                self.raise_error(f"{token.text} is not defined as a location")
            self._use_alias(self._alias_extent[token.text])
            self._consume_token()
            return location
        if (name := self.parse_optional_str_literal()) is not None:
            if self.parse_optional_characters(":"):
                return self._parse_file_position(name)
            if not self.parse_optional_characters("("):
                return NameLoc(StringAttr(name), NoneAttr())
            inner = self._parse_location()
            self.parse_characters(")")
            return NameLoc(StringAttr(name), inner)
        if self.parse_optional_characters("callsite"):
            with self.in_parens():
                callee = self._parse_location()
                self.parse_characters("at")
                caller = self._parse_location()
            return CallSiteLoc(callee, caller)
        if self.parse_optional_characters("fused"):
            metadata: Attribute = NoneAttr()
            if self.parse_optional_characters("<"):
                metadata = self.parse_attribute()
                self.parse_characters(">")
            parts = self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_location)
            return FusedLoc(ArrayAttr(parts), metadata)
        if not self.parse_optional_characters("unknown"):
            self.raise_error("expected a location")
        return UNKNOWN_LOC

    def _parse_file_position(self, file: str) -> FileLineColLoc:
        """Of a range, such as `"f":1:2 to :9`, the start is kept."""
        line = self.parse_integer(False, False)
        column = self.parse_integer(False, False) if self.parse_optional_characters(":") else 0
        if self.parse_optional_characters("to"):
            self.parse_optional_integer(False, False)
            self.parse_characters(":")
            self.parse_integer(False, False)
        return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))

    # Numbers.

    def _parse_literal(self) -> str:
        sign = self.parse_optional_characters("-") or ""
        token = self.state.current_token
        if token.kind not in _NUMBERS and (sign or token.text not in ("true", "false")):
            self.raise_error("expected a number")
        self._consume_token()
        return sign + token.text

    def parse_optional_builtin_int_or_float_attr(self) -> IntegerAttr | FloatAttr | None:
        token = self.state.current_token
        if token.kind not in _NUMBERS and token.text != "-":
            return self.try_parse_builtin_boolean_attr()
        literal = self._parse_literal()
        type_ = f64 if "." in literal else i64
        if self.parse_optional_characters(":"):
            type_ = self.parse_type()
        with self.blaming(token.start):
            if isinstance(type_, AnyFloat):
                return float_attr(literals.float_bits(literal, type_), type_)
            if isinstance(type_, IntegerType | IndexType):
                return IntegerAttr(literals.integer_value(literal, type_), type_)
            raise ValueError(f"a number cannot have type {type_}")

    def _parse_builtin_densearray_attr(self) -> DenseArrayBase:
        self.parse_characters("<", " in dense array")
        start, type_, texts = self.pos, self.parse_type(), []
        if not isinstance(type_, IntegerType | AnyFloat):
            self.raise_error("an array's elements must be integers or floats", start)
        if self.parse_optional_characters(":"):
            texts = self.parse_comma_separated_list(self.Delimiter.NONE, self._parse_literal)
        self.parse_characters(">", " in dense array")
        with self.blaming(start):
            return DenseArrayBase(type_, BytesAttr(literals.pack_literals(texts, type_)))

    def _parse_elements(self, texts: list[str]) -> tuple[int, ...]:
        """Adds the literals to `texts`, two for a complex number, and gives their shape."""
        if self.state.current_token.text == "[":
            start = self.pos
            shapes = self.nested(
                self.parse_comma_separated_list,
                self.Delimiter.SQUARE,
                lambda: self._parse_elements(texts),
            )
            if len(set(shapes)) > 1:
                self.raise_error("the rows of this literal differ in shape", start)
            return (len(shapes), *(shapes[0] if shapes else ()))
        if self.parse_optional_characters("("):
            texts.append(self._parse_literal())
            self.parse_characters(",")
            texts.append(self._parse_literal())
            self.parse_characters(")")
        else:
            texts.append(self._parse_literal())
        return ()

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr:
        self.parse_characters("<", " in dense attribute")
        start, texts, shape = self.pos, [], None
        hexadecimal = self._parse_optional_token(Kind.STRING_LIT)
        if hexadecimal is None and self.state.current_token.text != ">":
            shape = self._parse_elements(texts)
        self.parse_characters(">", " in dense attribute")
        if type is None:
            self.parse_characters(":", " in dense attribute")
            type = self._parse_dense_literal_type()
        with self.blaming(start):
            if hexadecimal is not None:
                return literals.dense_from_hex(hexadecimal.text[1:-1], type)
            if shape is None and type.element_count():
                raise ValueError(f"the literal is empty, but {type} is not")
            if shape and shape != type.get_shape():
                raise ValueError(f"the literal has shape {list(shape)}, unlike {type}")
            parts = 2 if isinstance(type.element_type, ComplexType) else 1
            if shape is not None and len(texts) != parts * prod(shape):
                raise ValueError(f"the literal's elements are not of type {type.element_type}")
            scalar = literals.scalar_type(type.element_type)
            return from_bytes(literals.pack_literals(texts, scalar), type)

    # Resources. Their blobs stand at the end of the file, but a handle depends on its blob.

    def _parse_builtin_dense_resource_attr(self) -> DenseResourceAttr:
        if self._blobs is None:
            self._blobs = {}
            self._read_all_ahead(_METADATA, self._parse_file_metadata_dictionary)
        start = self.pos
        with self.in_angle_brackets():
            name = self.parse_identifier_or_str_literal(" as the resource's name")
        self.parse_characters(":", " in dense_resource attribute")
        type_ = self._parse_dense_literal_type()
        if name not in self._handles:
            self._handles[name] = store_blob(name, self._blobs.get(name, ""))
        size = blob_size(self._handles[name])
        needed = type_.element_count() * byte_size(type_.element_type)
        if size not in (None, needed):
            self.raise_error(f"{type_} takes {needed} bytes, but {name} has {size}", start)
        return DenseResourceAttr.from_params(self._handles[name], type_)

    def _parse_resource(self, dialect_name: str, interface: Any) -> None:
        if dialect_name != "builtin":
            return super()._parse_resource(dialect_name, interface)
        start, name = self.pos, self.parse_identifier_or_str_literal()
        self.parse_characters(":")
        blob = self._parse_token(Kind.STRING_LIT, "expected a string").text[1:-1]
        if len(blob) % 2 or not _BLOB.fullmatch(blob):
            self.raise_error(f"{name} must be 0x, 4 bytes of alignment, then hex data", start)
        if self._blobs is None:
            self._blobs = {}
        if self._blobs.setdefault(name, blob) != blob:
            self.raise_error(f"the resource {name} is defined twice", start)
