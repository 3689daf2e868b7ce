"""The kernels' division by the page size, built for the host, and the sizes that it allows."""

import ctypes

import pytest
from host import built
from hypothesis import given
from hypothesis import strategies as st

from cutegen import ArgumentError, archs
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.attention import choose
from cutegen.emitters.attention.caches import KEY_BITS, page_divisor
from cutegen.emitters.attention.prefill import TmaPrefillSpec
from cutegen.emitters.attention.problem import AttentionProblem, check_page_size

SOURCE = f"""
#include "cutegen/scheduler/page_size.cuh"
static_assert(cutegen::PageSize::kKeyBits == {KEY_BITS});
extern "C" void divide(int slots, int inverse, int shift, int key, int* result) {{
  const cutegen::PageSize size{{slots, inverse, shift}};
  result[0] = size.index_of(key), result[1] = size.slot_of(key);
}}
"""
KEYS = 1 << KEY_BITS
SIZES = [1, 2, 4, 8, *range(16, 4097, 16)]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    library, result = built(SOURCE, tmp_path_factory.mktemp("host")), (ctypes.c_int * 2)()

    def check(page_size, key):
        constants = page_divisor(page_size).values()
        assert max(constants) < 2**31
        library.divide(*constants, key, result)
        assert tuple(result) == divmod(key, page_size)

    return check


def test_the_division_is_exact_at_the_ends_of_the_first_and_last_pages(check):
    for size in (*SIZES, 2**29 + 16, 2**30 - 16, 2**30):
        check_page_size(size)
        last = KEYS // size * size
        for key in (0, size - 1, size, last - 1, last, KEYS - 1):
            check(size, min(key, KEYS - 1))


@given(st.integers(1, 2**26), st.integers(0, KEYS - 1))
def test_the_division_is_exact_for_any_key(check, sixteens, key):
    check(16 * sixteens, key)


@pytest.mark.parametrize("size", [-16, 0, 3, 12, 24, 520, 2**30 + 16])
def test_other_sizes_are_refused(size):
    with pytest.raises(ArgumentError, match=f"the page size is {size}; .* a multiple of 16"):
        check_page_size(size)


@pytest.mark.parametrize("cache", [DataType.bf16, DataType.e4m3], ids=str)
@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
def test_a_tma_box_is_a_power_of_two_that_tiles_both_a_page_and_a_block(arch, cache):
    types = DataType.bf16, DataType.bf16
    for size in SIZES:
        problem = AttentionProblem(1, 500, 8, 2, 64, 64, *types, cache=cache, page_size=size)
        for choice in choose.ranked(problem, Machine(archs.get(arch), 132)):
            if not isinstance(choice.spec, TmaPrefillSpec):
                continue
            box = choice.launch["box_keys"]
            assert box.bit_count() == 1
            assert size % box == choice.spec.block_keys % box == 0
            assert box >= min(size, 16)
