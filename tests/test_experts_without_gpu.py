"""16-bit and W8A8 experts: their packed format, their checks and their plans."""

import pickle

import pytest
import torch
from checkout import ROOT
from tracing import meta, on_meta, traced

import cutegen
from cutegen.archs import ARCHS
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters import catalog
from cutegen.emitters.moe import choose, variants
from cutegen.emitters.moe.problem import ExpertProblem, ExpertVariant

BF16, F16, E4M3, INT8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8
FORMATS = {E4M3: "fp8", INT8: "int8"}
FIXTURE = ROOT / "tests/data/row-major-format-1.pt"
each_operand = pytest.mark.parametrize("operand", [BF16, F16, E4M3, INT8], ids=str)


def layer_of(operand, experts=2, hidden=40, inner=24):
    torch.manual_seed(0)
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    values = [torch.randn(experts, *shape) for shape in shapes]
    if operand not in FORMATS:
        return [x.to(operand) for x in values]
    return [cutegen.quantize_weight(x, FORMATS[operand], group_size=None) for x in values]


def pack(operand, layer=None, **options):
    dtype = operand if operand in FORMATS else None
    return cutegen.pack_experts(
        *layer or layer_of(operand), **{"activation_dtype": dtype} | options
    )


def values_of(state, prefix):
    values = state[f"{prefix}.values"]
    values = (values.view(E4M3) if values.dtype == torch.uint8 else values).float()
    return values * state.get(f"{prefix}.scales", torch.ones(1))[..., None]


def call(packed, tokens=3, dtype=BF16, hidden=40, **options):
    routing = meta(tokens, 2), meta(tokens, 2, dtype=torch.int32)
    return cutegen.fused_moe(meta(tokens, hidden, dtype=dtype), packed, *routing, **options)


@each_operand
def test_packing_keeps_every_weight_and_pads_with_zeros(operand):
    layer, bias = layer_of(operand), torch.randn(2, 24)
    state = pack(operand, layer, up_bias=bias).state_dict()
    packed = *values_of(state, "up").chunk(2, 1), values_of(state, "down")
    for ours, weight in zip(packed, layer, strict=True):
        expected = weight.dequantize() if operand in FORMATS else weight.float()
        assert torch.equal(ours[:, : expected.shape[1], : expected.shape[2]], expected)
        assert ours.count_nonzero() == expected.count_nonzero()
    assert torch.equal(state["up.bias"], torch.nn.functional.pad(bias, (32, 8)))


def test_packing_costs_no_memory_at_aligned_sizes_and_shares_none():
    layer = [x.requires_grad_() for x in layer_of(BF16, 2, 64, 16)]
    packed = pack(BF16, layer)
    assert packed.nbytes == sum(x.nbytes for x in layer)
    for tensor in packed.state_dict().values():
        assert not tensor.requires_grad and tensor.data_ptr() not in [x.data_ptr() for x in layer]


def test_row_major_format_1_opens():
    for stored in torch.load(FIXTURE):
        opened = cutegen.PackedExperts.from_state_dict(stored["state"])
        state = pickle.loads(pickle.dumps(opened)).to("cpu").state_dict()
        assert list(state) == list(stored["state"])
        gate_up = values_of(state, "up").unflatten(1, (2, -1))
        assert torch.equal(gate_up[:, :, :8, :24], stored["gate_up"])
        assert torch.equal(values_of(state, "down")[..., :8], stored["down"])
        opened.copy_(pack(opened._up.dtype, layer_of(opened._up.dtype, 2, 24, 8), **stored["with"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up.header": torch.tensor([2, 3])}, "reads row-major format 1"),
        ({"up.header": torch.tensor([1, 2])}, "not that of torch.int8"),
        ({"down.scales": torch.ones(2, 39)}, r"scales has shape \[2, 39\]"),
        ({"down.scales": None}, "scales is missing"),
        ({"up.input_scale": torch.ones(1).half()}, "must be float32"),
        ({"up.values": torch.ones(2, 64, 40, dtype=INT8)}, "K a multiple of 16"),
    ],
)
def test_a_damaged_state_is_refused(changes, message):
    state = {k: x for k, x in (pack(INT8).state_dict() | changes).items() if x is not None}
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.PackedExperts.from_state_dict(state)


def test_only_like_experts_are_copied_in_place():
    static = pack(INT8, activation_scales=(0.5, torch.tensor(0.25)))
    assert [static.state_dict()[f"{x}.input_scale"].item() for x in ("up", "down")] == [0.5, 0.25]
    for old, new in ((pack(BF16), pack(F16)), (pack(E4M3), pack(INT8)), (pack(INT8), static)):
        with pytest.raises(cutegen.ArgumentError, match="must be packed just like"):
            old.copy_(new)


def test_fp8_with_one_scale_per_matrix_keeps_block_scales_unless_asked():
    layer = [cutegen.QuantizedWeight.from_fp8(x.to(E4M3), 0.5) for x in layer_of(BF16, 2, 48, 24)]
    assert "up.codes" in pack(E4M3, layer).state_dict()
    for scales in ("token", (1.0, 2.0)):
        assert "up.values" in pack(E4M3, layer, activation_scales=scales).state_dict()


def with_down(operand, down):
    return [*layer_of(operand)[:2], down]


def down_in(format, **options):
    return cutegen.quantize_weight(torch.randn(2, 40, 24), format, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pack(torch.float32), "up is of type torch.float32"),
        (lambda: pack(BF16, with_down(BF16, layer_of(F16)[2])), "all have one 16-bit dtype"),
        (lambda: pack(BF16, with_down(BF16, down_in("int4"))), "must all be quantized"),
        (lambda: pack(BF16, [x[0, 0] for x in layer_of(BF16)]), r"up has shape \[40\]"),
        (lambda: pack(BF16, [x[:0] for x in layer_of(BF16)]), "not empty"),
        (lambda: pack(BF16, activation_dtype=E4M3), "the weights are torch.bfloat16"),
        (lambda: pack(BF16, activation_scales=(1, 1)), "only 8-bit activations have scales"),
        (lambda: pack(INT8, activation_dtype=F16), "activation_dtype is torch.float16"),
        (lambda: pack(INT8, with_down(INT8, down_in("int8", group_size=16))), "down is"),
        (lambda: pack(INT8, with_down(INT8, down_in("int8", zero_point=True))), "symmetric"),
        (lambda: pack(E4M3, layer_of(INT8), activation_scales="token"), "needs FP8 weights"),
        (lambda: pack(INT8, activation_scales="tensor"), "a pair of scales"),
        (lambda: pack(INT8, activation_scales=(1.0, None)), "holds None"),
        (lambda: pack(INT8, activation_scales=(1.0, torch.ones(2))), "a tensor of one"),
        (lambda: pack(INT8, activation_scales=(0.0, 1.0)), "positive and finite"),
        (lambda: pack(INT8, activation_scales=(1.0, 1e39)), "positive and finite"),
        (lambda: call(pack(F16)), "must have the experts' dtype, torch.float16"),
        (lambda: call(pack(BF16), hidden=48), r"x has shape \[3, 48\]"),
        (lambda: call(pack(BF16), activation_dtype=E4M3), "the experts are torch.bfloat16"),
        (lambda: call(pack(INT8), activation_dtype=E4M3), "the experts are torch.int8"),
        (lambda: call(pack(E4M3), power_of_two=True), "needs experts with block scales"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.generator.plan(make)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("operand", "launches"), [(BF16, 3), (E4M3, 4), (INT8, 4)], ids=str)
def test_few_tokens_need_no_sort_and_every_kernel_has_a_name(arch, operand, launches):
    few, many = (cutegen.generator.plan(call, pack(operand), t, arch=arch) for t in (3, 5000))
    assert len(few.kernels) == launches  # an 8-bit layer launches one quantizer twice
    assert many.kernels[0] == f"moe_align_{arch}" and len(many.kernels) == launches + 1
    for name in {*few.kernels, *many.kernels}:
        assert catalog.named(name).name == name


@pytest.mark.parametrize("operand", [BF16, INT8], ids=str)
def test_the_layer_traces_as_one_graph_for_any_batch(operand):
    packed = on_meta(pack(operand))
    compiled, graphs = traced(lambda x, gates, ids: cutegen.fused_moe(x, packed, gates, ids))
    for tokens in (100, 301):
        x, gates = meta(tokens, 40), meta(tokens, 2)
        assert compiled(x, gates, gates.int()).shape == (tokens, 40)
    assert len(graphs) == 1


@pytest.mark.parametrize("arch", ARCHS.values(), ids=list(ARCHS))
def test_every_tile_config_is_chosen_and_no_grid_exceeds_a_limit_on_sms(arch):
    for blockwise in {False, variants.takes_block_scales(arch)}:
        variant, chosen = ExpertVariant(DataType.e4m3, blockwise=blockwise), set()
        for tokens in (1, 16, 128, 512, 1024, 16384):
            for machine in (Machine(arch, arch.sm_count), Machine(arch, 3, shared=True)):
                layer = [ExpertProblem(128, 128, 8 * tokens, 1536, 2048, variant)]
                choice = choose.choose(choose.with_block_rows(layer, machine, None)[0], machine)
                assert 0 < choice.launch["ctas"] <= machine.room(choice.spec.resident_ctas)
                chosen.add(choice.spec)
        assert chosen == set(variants.specs(arch, variant))


def test_any_one_tile_config_serves_every_token_count():
    machine = Machine(ARCHS["sm90"], 132)
    for spec in variants.specs(machine.arch, ExpertVariant()):
        for rows in (1, 257, 100_000):
            layer = [ExpertProblem(4, 64, rows, 512, 512, ExpertVariant())]
            (problem,) = choose.with_block_rows(layer, machine, [spec])
            assert choose.choose(problem, machine, [spec]).spec == spec


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("experts -m 1 --out-dtype fp16", 0, "Chosen: expert_gemm_sm90_fp16_16x64"),
        ("experts_int8 -m 4096 --experts 8 --top-k 2", 0, "Chosen: expert_gemm_sm90_int8_bf16_128"),
        ("experts_fp8 --arch sm89", 0, "activation_producer"),
        ("experts -m 0", 1, "m is 0"),
        ("experts --out-dtype fp32", 1, "must be 16-bit"),
    ],
)
def test_explain(cli, line, status, words):
    code, text = cli("explain", *line.split())
    assert code == status and words in text
