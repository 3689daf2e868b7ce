"""Specs refuse what is illegal, and derive the rest consistently."""

import dataclasses

import numpy
import pycute
import pytest
import torch

from cutegen import ArgumentError
from cutegen.archs import SM90
from cutegen.core.arguments import TensorMap
from cutegen.core.dtypes import DataType
from cutegen.core.render import emit
from cutegen.core.roles import Role, Roles
from cutegen.core.tile import Tile
from cutegen.emitters import catalog
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.problem import Epilogue
from cutegen.emitters.gemm.split_k import SplitKSpec

WIDE = PersistentSpec(arch="sm90", tile_n=192, sub_tile_n=192, stages=4)
NARROW = SplitKSpec(arch="sm90", tile_m=32, stages=8)


@pytest.mark.parametrize(
    ("spec", "changes", "message"),
    [
        (WIDE, {"stages": 5}, r"81,920 \(a\) \+ 122,880 \(b\) .* bytes, but sm90 allows 232,448"),
        (WIDE, {"tile_n": 208, "sub_tile_n": 208}, r"\(208 \+ 208\) / 2 = 208 registers"),
        (WIDE, {"sub_tile_n": 128}, "whole N sub-tiles"),
        (WIDE, {"stages": 1}, "stages is 1"),
        (WIDE, {"out": DataType.s8}, "out is"),
        (NARROW, {"tile_m": 24}, "tile_m is 24"),
        (NARROW, {"tile_m": 32.0}, "must be an integer"),
        (NARROW, {"accumulate": 1}, "True or False"),
        (NARROW, {"arch": "sm120"}, "needs wgmma, which sm120 lacks"),
        (NARROW, {"arch": "sm75"}, "sm80, sm86, sm89, sm90, sm100, sm120"),
    ],
)
def test_illegal_values_are_refused_with_the_arithmetic(spec, changes, message):
    with pytest.raises(ArgumentError, match=message):
        dataclasses.replace(spec, **changes)


@pytest.mark.parametrize("size", [numpy.int64(32), numpy.uint8(32), torch.tensor(32)])
def test_any_kind_of_integer_gives_the_same_spec_and_source(size):
    spec = dataclasses.replace(NARROW, tile_m=size)
    assert {spec} == {NARROW}
    assert emit(spec) == emit(NARROW)


def test_every_variant_has_its_own_name_and_a_sound_plan():
    specs = list(variants.variants(SM90))
    assert len({spec.name for spec in specs}) == len(specs)
    for spec in specs:
        assert catalog.named(spec.name) == spec
        end = 0
        for offset, region in spec.shared.placed:
            assert offset >= end
            assert offset % region.alignment == 0
            end = offset + region.nbytes
        assert end == spec.shared.nbytes <= SM90.shared_bytes
        assert spec.stages >= 3


def test_stages_fill_the_configs_share_of_an_sm():
    for entry in variants.entries(SM90):
        spec = variants.derive(SM90, entry, Epilogue())
        residents = entry.config.resident_ctas
        stage = sum(buffer.tile.nbytes for buffer in spec.pipeline.buffers) + 16
        taken = (spec.shared.nbytes + 1024) * residents
        assert taken <= 228 * 1024 < taken + (stage + 128) * residents


def test_barrier_counts_follow_from_the_roles():
    pipeline = WIDE.pipeline
    assert (pipeline.full_arrivals, pipeline.empty_arrivals) == (1 + 32, 8)
    assert pipeline.tma_bytes == (128 + 192) * 128


def test_the_128_byte_swizzle_is_the_one_that_tma_applies():
    tile = Tile(DataType.e4m3, 16, 128, swizzled=True)
    offset = pycute.ComposedLayout(tile.swizzle, 0, tile.layout)
    for row in range(16):
        for piece in range(8):
            assert offset(row, 16 * piece) == 128 * row + 16 * (piece ^ row % 8)
    assert tile.alignment == 1024


def test_building_blocks_refuse_what_the_hardware_cannot_do():
    with pytest.raises(ArgumentError, match="96 bytes"):
        Tile(DataType.bf16, 16, 48, swizzled=True)
    with pytest.raises(ArgumentError, match="at most 256"):
        TensorMap("a", Tile(DataType.e4m3, 512, 128), "")
    with pytest.raises(ArgumentError, match=r"240 \+ 240 \+ 32 = 512 registers.* 3 x 168"):
        Roles((Role("math", 8, "", 240), Role("load", 4, "", 32)))
    with pytest.raises(ArgumentError, match="per warpgroup"):
        Roles((Role("math", 6, "", 200), Role("load", 2, "", 40)))
