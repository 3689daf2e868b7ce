"""The dense and grouped GEMMs' result tests on each opt-in kernel, at sizes that suit the model."""

from functools import partial

import operands
import pytest
import torch
from blackwell import mutation
from gpu import test_epilogues as epilogues
from gpu import test_fp8_moe as moe
from gpu import test_gemm_results as dense
from gpu import test_grouped as grouped
from groups import LAYOUTS, Groups
from operands import E4M3, same_bits

import cutegen
from cutegen.core.registry import Entry
from cutegen.emitters.gemm import choose_grouped, variants
from cutegen.emitters.gemm.grouped import GROUPED
from cutegen.emitters.gemm.problem import GroupedProblem, GroupedVariant

pytestmark = [pytest.mark.gpu, pytest.mark.native(only=True)]

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Empty groups, and groups that end in each warp's rows, in a pair's second CTA and in later tiles.
UNEVEN = [0, 1, 17, 40, 0, 65, 100, 128, 129, 257, 0]


def dense_configs(arch):
    return [entry for entry in variants.entries(arch, native=True) if entry.schedule.opt_in]


def grouped_configs(arch, variant=GroupedVariant("offsets")):  # noqa: B008
    return [
        Entry(schedule, config)
        for schedule, table in GROUPED.on(arch)
        if schedule.opt_in
        for config in schedule.configs_for(variant, table)
    ]


def activating_configs(arch):
    return grouped_configs(arch, GroupedVariant("offsets", activation="silu", gated=True))


def forms(entries):
    """Return the first config of each form: on one CTA or on a pair, and swap-AB or not."""

    def form(entry):
        return tuple(vars(entry.config).get(name) for name in ("cluster_ctas", "swap_ab"))

    return list({form(entry): entry for entry in reversed(entries)}.values())[::-1]


each_dense_config = pytest.mark.layouts.with_args(dense_configs)
each_dense_form = pytest.mark.layouts.with_args(lambda arch: forms(dense_configs(arch)))
each_grouped_config = pytest.mark.layouts.with_args(grouped_configs)
each_grouped_form = pytest.mark.layouts.with_args(lambda arch: forms(grouped_configs(arch)))


@pytest.fixture
def force_grouped(forced, layout):
    """Make the grouped GEMM use the test's tile config."""

    def choose(problem, machine):
        spec = layout.schedule.from_config(
            machine.arch, layout.config, problem.variant, machine.debug
        )
        return next(x for x in choose_grouped.ranked(problem, machine) if x.spec == spec)

    forced(GroupedProblem, choose)


@each_dense_config
def test_dense_is_exact_at_ragged_edges(force, layout):
    dense.test_every_layout_is_exact_at_ragged_edges(force, layout)


@each_dense_config
def test_dense_walks_many_tiles_on_two_sms(force, layout):
    """There are more tiles than the work queue holds, and more K blocks than stages."""
    force(layout, 1)
    with cutegen.configure(sm_count=2):
        for k in (128, 400):
            dense.check_in_frames(layout.config.tile_m + 19, 4 * layout.config.tile_n + 8, k)


@each_dense_config
def test_dense_stream_k_is_exact_and_repeats_its_bits(force, layout):
    m, inputs = layout.config.tile_m + 5, operands.random(40, 264, 1024)
    for splits, sm_count in [(2, 14), (4, 32)]:
        force(layout, splits)
        with cutegen.configure(sm_count=sm_count):
            dense.check_in_frames(m, 392, 1424)
            first, *others = (cutegen.blockwise_gemm(*inputs) for _ in range(3))
        assert all(same_bits(first, other) for other in others)
    dense.test_every_split_of_k_is_exact(force, layout, splits=8)


@each_dense_form
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "accumulate"), [(FP16, FP32, True), (FP32, BF16, False)], ids=str
)
def test_dense_addends_count_once(force, layout, dtype, bias_dtype, accumulate):
    for splits in (1, 3):
        force(layout, splits)
        dense.check_in_frames(147, 328, 1168, dtype, bias_dtype, accumulate)


@each_dense_form
def test_dense_applies_an_epilogue_to_the_whole_sum(force, layout):
    inputs = operands.exact(147, 328, 656)
    for splits in (1, 2):
        force(layout, splits)
        gemm = partial(cutegen.blockwise_gemm, *inputs)
        epilogues.check_exact(gemm, operands.product(*inputs))


@each_dense_config
def test_dense_has_true_scales_and_keeps_nans_apart(force, layout):
    force(layout)
    dense.test_scales_are_true_fp32(300)
    dense.test_random_inputs_match_fp64_element_by_element(83, 576, 576)
    dense.test_scale_layouts_give_the_same_bits(83)
    dense.test_a_nan_stays_in_its_token()
    dense.test_every_byte_is_exact_on_both_sides_and_a_tokens_nan_survives()


@pytest.mark.layouts.with_args(lambda arch: dense_configs(arch)[:1])
def test_a_tokens_bits_do_not_depend_on_the_kernel(force, target, layout):
    a, a_scale, b, b_scale = operands.random(260, 264, 1024)
    with cutegen.configure(batch_invariant=True):
        force(layout)
        whole = cutegen.blockwise_gemm(a, a_scale, b, b_scale)
        for other in dense_configs(target):
            force(other)
            rows = torch.randperm(260, device="cuda")[:70]
            part = a.view(torch.uint8)[rows].view(E4M3)
            assert same_bits(cutegen.blockwise_gemm(part, a_scale[rows], b, b_scale), whole[rows])


def check_uneven_groups(grouping):
    for n, k, sm_count in [(8, 16, 132), (328, 656, 132), (136, 272, 2)]:
        groups = Groups.of(UNEVEN, n, k)
        with cutegen.configure(sm_count=sm_count):
            assert torch.equal(groups.run(grouping), groups.product().bfloat16()), (n, k)


@each_grouped_config
@pytest.mark.usefixtures("force_grouped")
def test_groups_by_offsets_are_exact(layout):
    check_uneven_groups("offsets")
    grouped.test_uneven_groups_are_exact("offsets", n=504, k=128)
    grouped.test_any_strides_and_index_type("offsets")
    grouped.test_nonsense_counts_stay_inside_the_tensors("offsets")


@each_grouped_form
@pytest.mark.parametrize("grouping", LAYOUTS[1:])
@pytest.mark.usefixtures("force_grouped")
def test_padded_groups_are_exact(layout, grouping):
    check_uneven_groups(grouping)
    grouped.test_nonsense_counts_stay_inside_the_tensors(grouping)
    if grouping == "masked_m":
        grouped.test_nan_in_unused_rows_changes_no_bit()
        for capacity in (8, 300):
            grouped.test_no_group_writes_into_another(capacity)


@pytest.mark.layouts.with_args(activating_configs)
@pytest.mark.parametrize("gated", [False, True], ids=["ungated", "gated"])
@pytest.mark.usefixtures("force_grouped")
def test_an_expert_layer_is_quantized_as_the_quantizer_does(layout, gated):
    moe.test_exact_sums_are_quantized_as_the_quantizer_does(gated)


@pytest.mark.layouts.with_args(lambda arch: activating_configs(arch)[:1])
def test_an_expert_layer_with_biases_and_odd_widths(layout):
    moe.test_activations_biases_and_odd_widths(2, "swigluoai", gated=True, on_input=False)
    moe.test_activations_biases_and_odd_widths(300, "swigluoai", gated=True, on_input=False)


# The mutation test tries both of the model's modes itself.
mutated = pytest.mark.native("sm100", only=True, when=lambda x: x.native == "late")


@mutated
@each_dense_form
def test_the_dense_kernel_needs_every_wait_and_commit(native, force, layout):
    force(layout, 2)  # a mutant may take an unwritten descriptor for a split, and use a workspace
    inputs = operands.exact(layout.config.tile_m, 6 * layout.config.tile_n + 8, 512)
    expected = operands.product(*inputs).bfloat16()

    def check():
        out = cutegen.blockwise_gemm(*inputs, out=torch.full_like(expected, torch.nan))
        assert torch.equal(out, expected)

    with cutegen.configure(sm_count=layout.config.cluster_ctas):
        mutation.require_every_wait(native, check)


@mutated
@each_grouped_form
@pytest.mark.usefixtures("force_grouped")
def test_the_grouped_kernel_needs_every_wait_and_commit(native, layout):
    # The work queue keeps the producer a few tiles ahead, so only a long K lets it lap the stages.
    groups = Groups.of([130, 3, 0, 40, 64, 9, 70], 136, 1280)
    (arguments, _), expected = groups.laid_out("offsets"), groups.product().bfloat16()

    def check():
        out = torch.full_like(expected, torch.nan)
        assert torch.equal(cutegen.grouped_blockwise_gemm(**arguments, out=out), expected)

    with cutegen.configure(sm_count=layout.config.cluster_ctas):
        mutation.require_every_wait(native, check)
