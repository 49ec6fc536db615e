"""Parses a model while reading its large weights straight into arrays.

Protobuf would hold three copies of them at once, and take most of the load time to make them.
"""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from onednn_ops.base.dtypes import U8, Array

LARGE = 1 << 14
VARINT, SIZED, FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError("a number does not end")


def _large_fields(file: BinaryIO, end: int, message: Message, name: str) -> Iterator[int]:
    """Parse into `message`, but stop at each large field `name`, and give where that ends."""
    wanted, parsed = message.DESCRIPTOR.fields_by_name[name].number, file.tell()

    def parse_until(position: int) -> None:
        file.seek(parsed)
        message.MergeFromString(file.read(position - parsed))

    while (start := file.tell()) < end:
        number, kind = divmod(_varint(file), 8)
        if kind not in (VARINT, SIZED, *FIXED_SIZES):
            break  # for protobuf to judge
        size = FIXED_SIZES.get(kind) or _varint(file) * (kind == SIZED)
        body = file.tell()
        if body + size > end:
            raise DecodeError("a field runs past the end")
        if number == wanted and size >= LARGE:
            parse_until(start)
            file.seek(body)
            yield body + size
            parsed = body + size
        file.seek(body + size)
    parse_until(end)


def parse_model(file: BinaryIO) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """The model, and the raw data that its initializers are left without, by their positions."""
    model, raw = onnx.ModelProto(), {}
    length = file.seek(0, 2)
    file.seek(0)
    for graph_end in _large_fields(file, length, model, "graph"):
        for tensor_end in _large_fields(file, graph_end, model.graph, "initializer"):
            for end in _large_fields(file, tensor_end, model.graph.initializer.add(), "raw_data"):
                raw[len(model.graph.initializer) - 1] = read_bytes(file, end - file.tell())
    return model, raw


def read_bytes(file: BinaryIO, count: int) -> Array:
    data = np.empty(count, U8)
    if file.readinto(data.data) != count:  # type: ignore[attr-defined]
        raise ValueError("the file shrank while it was read")
    return data
