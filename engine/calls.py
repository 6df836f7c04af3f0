"""Method calls as plain data, for a socket that others may reach.

A call is a header, its arguments as JSON, and then the bytes of their arrays. Decoding runs nothing, and builds
only the types that the method's annotations declare, so a new field of an argument needs no code here.
"""

import math
import struct
from collections.abc import Callable, Sequence
from itertools import starmap
from types import GenericAlias
from typing import Any, get_type_hints

import numpy as np
from pydantic import ConfigDict, TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

_HEADER = struct.Struct(">QII")  # the bytes of the whole call, the method's number, and the bytes of the JSON
_ALIGNMENT = 8
_DTYPES = {code: np.dtype(code) for code in "?bBhHiIlLqQefd"}
_SIZE = core_schema.int_schema(ge=0, lt=1 << 40)


class CallCodec:
    """For these methods only. Their arguments may be whatever pydantic can read from JSON, and arrays of numbers."""

    def __init__(self, methods: Sequence[Callable[..., Any]]) -> None:
        self._names = [method.__name__ for method in methods]
        schemas = [_arguments_schema(method) for method in methods]
        self._serializers = [SchemaSerializer(schema) for schema in schemas]
        self._validators = [SchemaValidator(schema) for schema in schemas]

    def encode(self, method: str, arguments: tuple[Any, ...]) -> bytearray:
        number, binary = self._names.index(method), _Binary()
        # The fallback lets a NumPy scalar stand for a Python one.
        text = self._serializers[number].to_json(arguments, context=binary, fallback=np.generic.item, warnings=False)
        text += b" " * (-len(text) % _ALIGNMENT)
        header = _HEADER.pack(_HEADER.size + len(text) + binary.size, number, len(text))
        return bytearray().join((header, text, *binary.parts))

    def decode(self, data: bytearray) -> tuple[str, tuple[Any, ...]]:
        """A method's name and its arguments, whose arrays are views of `data`. Anything else is a ValueError."""
        _, number, text_bytes = _HEADER.unpack_from(data)
        if number >= len(self._names):
            raise ValueError(f"there is no method number {number}")
        end = _HEADER.size + text_bytes
        arguments = self._validators[number].validate_json(data[_HEADER.size : end], context=memoryview(data)[end:])
        return self._names[number], arguments


def call_bytes(start: bytearray) -> int:
    """Of the call that begins with `start`."""
    return _HEADER.unpack_from(start)[0]


class _Binary:
    """What follows the JSON. The parts are copied only once, when the call is joined."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.size = 0

    def add(self, part: bytes | np.ndarray, size: int) -> int:
        """Returns where it starts."""
        start, padding = self.size, -size % _ALIGNMENT
        self.parts += part, bytes(padding)
        self.size += size + padding
        return start


def _arguments_schema(method: Callable[..., Any]) -> Any:
    types = tuple(kind for name, kind in get_type_hints(method).items() if name != "return")
    arguments: Any = GenericAlias(tuple, types)
    adapter = TypeAdapter(arguments, config=ConfigDict(arbitrary_types_allowed=True))
    return _with_binary(adapter.core_schema)


def _with_binary(schema: Any) -> Any:
    """The schema, with its bulky parts moved out of the JSON."""
    match schema:
        case {"type": "is-instance", "cls": np.ndarray}:
            return _array_schema()
        case {"type": "list", "items_schema": {"type": "tuple", "items_schema": [_, _, *_] as columns}} if all(
            column == core_schema.int_schema() for column in columns
        ):
            return _table_schema(len(columns))
        case dict():
            return {key: _with_binary(part) for key, part in schema.items()}
        case list():
            return [_with_binary(part) for part in schema]
    return schema


def _array_schema() -> Any:
    def write(array: np.ndarray, info: Any) -> tuple[str, tuple[int, ...], int]:
        return array.dtype.char, array.shape, info.context.add(np.ascontiguousarray(array), array.nbytes)

    def read(place: tuple[str, tuple[int, ...], int], info: Any) -> np.ndarray:
        code, shape, start = place
        return _span(info.context, start, math.prod(shape), _DTYPES[code]).reshape(shape)

    shape = core_schema.tuple_schema([_SIZE], variadic_item_index=0, max_length=8)
    return _placed(write, read, [core_schema.literal_schema([*_DTYPES]), shape, _SIZE])


def _table_schema(columns: int) -> Any:
    """For a list of tuples of integers. A step may have thousands, which JSON reads slowly."""
    layouts = {code: struct.Struct(code * columns) for code in "iq"}

    def write(rows: list[tuple[int, ...]], info: Any) -> tuple[str, int, int]:
        try:
            code, packed = "i", b"".join(starmap(layouts["i"].pack, rows))
        except struct.error:
            code, packed = "q", b"".join(starmap(layouts["q"].pack, rows))
        return code, len(rows), info.context.add(packed, len(packed))

    def read(place: tuple[str, int, int], info: Any) -> list[tuple[int, ...]]:
        code, rows, start = place
        return (
            list(layouts[code].iter_unpack(_span(info.context, start, rows * columns, _DTYPES[code]).data))
            if rows
            else []
        )

    return _placed(write, read, [core_schema.literal_schema([*layouts]), _SIZE, _SIZE])


def _placed(write: Callable[..., Any], read: Callable[..., Any], place: list[Any]) -> Any:
    """The schema of a value that the JSON only points to."""
    serialization = core_schema.plain_serializer_function_ser_schema(write, info_arg=True)
    return core_schema.with_info_after_validator_function(
        read, core_schema.tuple_schema(place), serialization=serialization
    )


def _span(binary: memoryview, start: int, count: int, dtype: np.dtype) -> np.ndarray:
    if start + count * dtype.itemsize > len(binary):
        raise ValueError("an array ends after the call does")
    return np.frombuffer(binary, dtype, count, start)
