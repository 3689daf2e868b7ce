"""Reusing TMA descriptors, against a stand-in for the driver's encoder."""

import ctypes
import random
import struct

import pytest

from cutegen.runtime import driver, launch


@pytest.fixture(params=[1, 0], ids=["known format", "other format"])
def encoder(request, monkeypatch):
    """Give the list of the encoded sizes, and whether the format is the known one."""
    encoded = []

    def encode(target, dtype, rank, address, sizes, strides, box, *rest):
        def read(array, code, count):
            return list((code * count).from_address(ctypes.cast(array, ctypes.c_void_p).value))

        sizes, strides = (
            read(sizes, ctypes.c_uint64, rank),
            read(strides, ctypes.c_uint64, rank - 1),
        )
        is_large = max(x * (y - 1) for x, y in zip(strides, sizes[1:], strict=True)) >= 128 << 10
        content = struct.pack("2Q16x", address.value, is_large << 85 - 64)
        content += struct.pack(f"{rank}I", *(size - request.param for size in sizes))
        content += struct.pack(f"{2 * rank - 1}I", *strides, *read(box, ctypes.c_uint32, rank))
        ctypes.memmove(target, content.ljust(128, b"\0"), 128)
        encoded.append(sizes)
        return 0

    monkeypatch.setattr(launch, "_encode_tiled", lambda: encode)
    monkeypatch.setattr(driver, "version", lambda: (13, 2))
    return encoded, request.param


def _new():
    return launch.TensorMap("x", element_bytes=2, swizzle_bytes=128)


def test_a_reused_map_equals_a_new_one(encoder):
    draw, reused = random.Random(0), _new()
    inner, stride, box, is_matrix = 8, 1024, 16, False
    for step in range(1, 2000):
        tokens = draw.choice([3, 64, 65, 66, 300, 5000, 70_000])
        match draw.randrange(24):
            case 0:
                inner = draw.choice([4, 8])
            case 1:
                stride = draw.choice([1024, 2048])
            case 2:
                box = draw.choice([8, 16])
            case 3:
                is_matrix = not is_matrix
        geometry = (1, tokens, inner, 128), (0, stride, 128, 1), (1, box, 1, 64)
        if is_matrix:
            geometry = (tokens, inner), (stride, 1), (box, 64)
        fresh = _new()
        assert reused.describe(16 * step, geometry) and fresh.describe(16 * step, geometry)
        assert ctypes.string_at(reused.location, 128) == ctypes.string_at(fresh.location, 128)


def test_new_token_counts_skip_the_driver_only_if_its_format_is_known(encoder):
    (encoded, is_known), tensor_map = encoder, _new()
    for tokens in range(100, 200):
        tensor_map.describe(256, ((tokens, 1024), (1024, 1), (8, 64)))
    assert len(encoded) == (3 if is_known else 100)
