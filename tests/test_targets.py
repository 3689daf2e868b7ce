"""Which chip takes which kernels, and that every call finds one that fits."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cutegen
from cutegen import UnsupportedError, archs
from cutegen._settings import Settings
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.render import emit
from cutegen.emitters import catalog, stream_k
from cutegen.emitters.attention import variants as attention
from cutegen.emitters.gemm import choose as gemm
from cutegen.emitters.gemm import grouped_variants as grouped
from cutegen.emitters.gemm import variants as gemm_variants
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.emitters.marlin import choose as marlin
from cutegen.emitters.marlin import variants as marlin_variants
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant, routed
from cutegen.emitters.marlin.spec import activation_dtypes
from cutegen.emitters.moe.align import AlignSpec
from cutegen.jit import build, kernels
from cutegen.runtime import compiler, driver

ARCHS = archs.ARCHS
STRIPED = [arch for arch in ARCHS.values() if arch is not archs.SM90]
RELATIVES = {"sm87": "sm80", "sm103": "sm100", "sm121": "sm120"}
each_target = pytest.mark.parametrize("arch", ARCHS.values(), ids=list(ARCHS))


@pytest.fixture
def card(monkeypatch):
    """Pretend that the GPU is this chip. Loading a kernel gives back its machine code."""

    def use(capability):
        monkeypatch.setattr(driver, "device", lambda _: driver.Device(0, "a card", capability, 40))
        monkeypatch.setattr(driver, "load", lambda cubin, *rest: cubin)
        monkeypatch.setattr(kernels, "_loaded", {})

    monkeypatch.setattr(kernels, "_bundled", {})
    return use


def test_targets_and_their_shared_memory():
    kilobytes = [arch.shared_bytes // 1024 for arch in ARCHS.values()]
    assert list(ARCHS) == ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120"]
    assert kilobytes == [163, 99, 99, 227, 227, 99]
    assert archs.get("sm_90a") is archs.of_capability((9, 0)) is archs.SM90


@pytest.mark.parametrize(("name", "nearest"), RELATIVES.items())
def test_a_relative_takes_its_targets_kernels_and_compiles_them_for_itself(card, name, nearest):
    chip = archs.chip(name)
    card(chip.capability)
    assert kernels.machine(0, Settings()).arch is archs.get(name) is ARCHS[nearest]
    specs = catalog.samples(ARCHS[nearest])
    specs = list(
        {spec.op: spec for spec in specs if "gemm" in spec.op or "d128" in spec.name}.values()
    )
    for spec, binary in zip(specs, build.compile_all(specs, chip), strict=True):
        assert f"for '{chip.code}'" in binary.log
        assert kernels._load(spec, 0).function == binary.cubin


@pytest.mark.parametrize(
    ("capability", "message"),
    [((7, 5), r"7\.5, but cutegen needs sm80"), ((13, 0), r"13\.0, but cutegen knows only sm80")],
)
def test_other_chips_are_refused(card, capability, message):
    card(capability)
    with pytest.raises(UnsupportedError, match=message):
        kernels.machine(0, Settings())


@pytest.mark.parametrize(
    ("own", "asked", "lacking"),
    [
        ("sm80", "sm89", "FP8 conversions, FP8 mma.sync"),
        ("sm86", "sm80", "163 KB of shared memory"),
        ("sm89", "sm120", "TMA"),
        ("sm100", "sm90", "wgmma"),
    ],
)
def test_a_card_refuses_kernels_that_it_cannot_run(card, own, asked, lacking):
    card(ARCHS[own].capability)
    with pytest.raises(UnsupportedError, match=f"arch is {asked}, whose kernels need .*{lacking}"):
        kernels.machine(0, Settings(arch=asked))
    assert kernels.machine(0, Settings(arch="sm86")).arch.name == "sm86"


def test_hopper_runs_every_target():
    assert not any(map(archs.SM90.lacks, ARCHS.values()))


def test_a_bundle_serves_only_chips_that_can_load_it(card, tmp_path):
    for name in ("sm80", "sm100"):
        specs, chip = [AlignSpec(arch=name)], ARCHS[name]
        build.write_bundle(tmp_path / name, specs, build.compile_all(specs, chip), chip, "")
        cutegen.load(tmp_path / name)
    served = {}
    for name, chip in archs.CHIPS.items():
        card(chip.capability)
        if names := kernels.at_hand(0).names:
            (served[name],) = (kernel.removeprefix("moe_align_") for kernel in names)
    ampere = dict.fromkeys(("sm80", "sm86", "sm89"), "sm80")  # not Orin, which is a Tegra
    assert served == ampere | dict.fromkeys(("sm100", "sm103"), "sm100")


@each_target
def test_every_variant_fits_and_has_its_own_name(arch):
    """A spec that does not fit raises."""
    specs = [*attention.variants(arch), *gemm_variants.variants(arch), *grouped.variants(arch)]
    uses = [MarlinVariant(), MarlinVariant("sorted", row_weight="output")]
    for packing, use in itertools.product(marlin_variants.packings(), uses):
        for tokens in (None, *activation_dtypes(packing)):
            specs += marlin_variants.specs(
                arch, DataType.bf16, packing, use._replace(activation_dtype=tokens)
            )
    assert len({spec.name for spec in specs}) == len(specs)
    assert max(spec.shared.nbytes for spec in specs) <= arch.shared_bytes


@each_target
def test_the_catalog_has_every_op_and_its_ctas_share_an_sm_as_planned(arch):
    specs = catalog.catalog(arch)
    assert {spec.op for spec in specs} == {spec.op for spec in catalog.catalog(archs.SM90)}
    for spec in specs:
        assert spec.shared.nbytes <= arch.shared_budget(getattr(spec, "resident_ctas", 1)), (
            spec.name
        )


@each_target
def test_only_sm86_leaves_the_prefetch_hint_out(arch):
    hint = f"kPrefetchLines = {str(arch.name != 'sm86').lower()};"
    copying = [spec for spec in catalog.samples(arch) if "gemm" in spec.op or "d128" in spec.name]
    assert len(copying) > 7
    assert all(hint in emit(spec).cuda for spec in copying)


@given(
    st.sampled_from(STRIPED),
    st.integers(1, 20000),
    st.integers(1, 4000),
    st.integers(1, 2000),
    st.integers(1, 300),
    st.booleans(),
    st.booleans(),
)
def test_striped_launches_keep_to_their_limits(arch, m, n, k, sm_count, shared, invariant):
    machine = Machine(arch, sm_count, shared, invariant)
    int4 = MarlinProblem(m, 8 * n, 16 * k, DataType.bf16, marlin_variants.INT4, experts=8)
    for choices in (
        gemm.ranked(GemmProblem(m, 8 * n, 16 * k), machine),
        *(marlin.ranked(routed(int4, rows, 8), machine) for rows in (0, 16, 128)),
    ):
        assert choices
        for choice in choices:
            ctas, least, spec = choice.launch["ctas"], choice.launch["least_blocks"], choice.spec
            assert 1 <= ctas <= (sm_count if shared else stream_k.MOST_CTAS)
            assert not (invariant and least)
            assert choice.workspace_floats == bool(least) * 2 * ctas * spec.tile_m * spec.tile_n
            assert choice.workspace_floats * 4 <= sm_count << 17


@pytest.mark.parametrize("arch", STRIPED, ids=lambda arch: arch.name)
def test_few_tiles_are_striped_and_many_are_not(arch):
    machine = Machine(arch, arch.sm_count)
    assert gemm.choose(GemmProblem(1, 576, 7168), machine).launch["least_blocks"]
    assert not gemm.choose(GemmProblem(16384, 7168, 512), machine).launch["least_blocks"]


@pytest.mark.parametrize(
    ("version", "warned"),
    [
        ((13, 0, 88), ["sm120", "sm121"]),
        ((13, 1, 115), []),
        ((13, 2, 78), ["sm100", "sm103", "sm120", "sm121"]),
        ((13, 2, 86), []),
    ],
)
def test_compilers_that_are_known_to_miscompile_a_chip_get_a_warning(version, warned, recwarn):
    nvcc = compiler.Nvcc(version, "nvcc", ())
    for chip in archs.CHIPS.values():
        nvcc.warn_of_miscompile(build.target_of(chip))
    assert {warning.category for warning in recwarn} <= {cutegen.CompilerWarning}
    named = [x for x, chip in archs.CHIPS.items() for w in recwarn if chip.code in str(w.message)]
    assert named == warned


def test_nvrtc_tells_its_build_number():
    found = compiler.Nvrtc.find()
    assert found._exact_version()[:2] == found.version and found._exact_version()[2] > 0
