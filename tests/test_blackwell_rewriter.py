"""The rewriting of Blackwell's PTX for the model, which needs no GPU."""

import re

import pytest
from blackwell import calibrated, probe, ptx, toolchain
from blackwell.model import ModelledKernel
from blackwell.ptx import UnmodelledError
from blackwell.rewrite import rewrite

WAIT = "mbarrier.try_wait.parity.shared::cta.b64 %p1, [%r1+8], %r2;"
LOAD = "tcgen05.ld.sync.aligned.32x32b.x2.b32{%r1, %r2},[%r3];"
WAIT_LOADS = "tcgen05.wait::ld.sync.aligned;"


def module(*lines):
    opening = ".version 8.8\n.target sm_100f\n.address_size 64\n.visible .entry k(.param .u32 x)\n{"
    return "\n".join([opening, *lines, "}", '.file 1 "k.cu"', '.file 2 "barrier.cuh"'])


def rewritten(*lines):
    return rewrite(module(*lines), model="")


def test_what_hopper_has_stays_as_it_is():
    lines = ["$L__BB0_1:", "@!%p2 bra $L__BB0_1;", "ld.shared.v2.b32 {%r1, %r2}, [%r3+-16];"]
    text = rewritten(*lines).ptx
    assert text.endswith("\n".join([*lines, "}\n"]))
    assert ".target sm_90a" in text
    assert re.search(r"\.param \.u32 x,\s*\.param \.u64 model_launch\s*\)", text)


@pytest.mark.parametrize(("guard", "skip"), [("@%p7", "@!%p7 bra"), ("@!%p7", "@%p7 bra")])
def test_a_guard_covers_the_whole_replacement(guard, skip):
    text = rewritten(f"{guard} mbarrier.arrive.shared::cta.b64 _, [%r1];").ptx
    order = [text.index(x) for x in (skip, "call model_arrive", "mbarrier.arrive", "model_skip:")]
    assert order == sorted(order)


@pytest.mark.parametrize(
    "line",
    [
        "tcgen05.cp.cta_group::1.128x256b [%r1], %rd1;",
        "tcgen05.ld.sync.aligned.16x256b.x1.b32 {%r1, %r2, %r3, %r4}, [%r5];",
        "tcgen05.mma.cta_group::1.kind::tf32 [%r1], %rd1, %rd2, %r2, {%r3, %r3, %r3, %r3}, %p1;",
        "tcgen05.mma.cta_group::1.kind::f16 [%r1], %rd1, %rd2, %r2, {%r3, %r3, %r3, %r3}, %p1, 2;",
        "mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e5m2.e4m3"
        ".f32.ue8m0 {%f1}, {%r1}, {%r2}, {%f1}, {%r3}, {0, 0}, {%r4}, {0, 0};",
        "mbarrier.try_wait.shared::cta.b64 %p1, [%r1], %rd1;",
        "cp.async.mbarrier.arrive.shared.b64 [%r1];",
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p1, %q1;",
    ],
)
def test_an_instruction_that_the_model_lacks_is_refused(line):
    with pytest.raises(UnmodelledError, match=re.escape(line.split()[0])):
        rewritten(line)


def test_a_form_that_the_model_has_but_calibration_lacks_is_refused():
    with pytest.raises(UnmodelledError, match=r"no calibration kernel exercises: tcgen05.ld.*x1\."):
        ModelledKernel("k", module("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r1}, [%r2];"))


def test_every_bit_of_a_descriptor_is_an_address_a_stride_or_checked():
    form = "tcgen05.mma.cta_group::1.kind::f8f6f4, A in shared memory"
    fields = [1 << 4 | 128 // 8 << 17 | 128 // 16 << 24, *[2 << 61 | 1 << 46] * 2]
    calibrated.require("k", calibrated.descriptor_uses(form, *fields))
    for index, width in enumerate((32, 64, 64)):
        for bit in range(width):
            changed = [x ^ (i == index) << bit for i, x in enumerate(fields)]
            is_number = index > 0 and 0x3FFF_3FFF_3FFF >> bit & 1
            uses = calibrated.descriptor_uses(form, *changed)
            assert (uses <= calibrated.recorded()) == is_number, (index, bit)


def test_unrolled_copies_of_a_wait_are_one_site_and_its_callers_are_apart():
    def called_at(line):
        return f".loc 1 {line} 3\n.loc 2 9 1, function_name $L__info, inlined_at 1 {line} 3\n{WAIT}"

    sites = rewritten(called_at(20), called_at(30), called_at(20)).sites
    assert [str(site).partition(" at ")[2] for site in sites if site.is_wait_or_commit] == [
        "barrier.cuh:9 in k.cu:20",
        "barrier.cuh:9 in k.cu:30",
    ]


def test_a_load_reaches_the_first_wait_of_each_path():
    lines = ["$L__top:", WAIT_LOADS, LOAD, "@%p1 bra $L__top;", WAIT_LOADS, WAIT_LOADS]
    body = ptx.parse(module(*lines)).body
    assert sorted(ptx.first_reached(body, 2, WAIT_LOADS.rstrip(";"))) == [1, 4]


def test_a_late_load_fills_the_copies_of_its_registers_but_no_other_result():
    copy, use = "mov.b32 %r8, %r2;", "add.s32 %r9, %r1, 1;"
    at_the_wait = rewritten(LOAD, copy, use, WAIT_LOADS).ptx.partition("model_wait_loads")[2]
    assert re.search(rf"ld\.\S+ %r1, .*ld\.\S+ %r2, .*{copy}", at_the_wait, re.S)
    assert use not in at_the_wait


@pytest.mark.skipif(not toolchain.find_ptxas(), reason="needs ptxas")
def test_a_rewritten_kernel_assembles_for_hopper():
    assert "tcgen05.mma" in probe.ptx()
    assert toolchain.assemble(ModelledKernel("probe", probe.ptx()).ptx).startswith(b"\x7fELF")
