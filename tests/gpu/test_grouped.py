"""grouped_blockwise_gemm: its results, and what every op promises."""

import operands
import pytest
import torch
from groups import LAYOUTS, Groups
from late_writer import write_late
from operands import frame_is_intact, framed, same_bits
from promises import assert_overlapping_runs_agree, assert_traceable

import cutegen

pytestmark = pytest.mark.gpu

# Every width of wgmma, regular tiles that are not full, and groups of several tiles.
UNEVEN = [0, 1, 16, 17, 40, 64, 65, 0, 0, 90, 100, 127, 128, 129, 191, 250, 256, 257, 330, 700, 0]
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@each_layout
@pytest.mark.usefixtures("each_grouped_kernel")
@pytest.mark.parametrize(("n", "k"), [(8, 16), (576, 1552), (904, 1552), (504, 128)])
def test_uneven_groups_are_exact(layout, n, k):
    groups = Groups.of(UNEVEN, n, k)
    for sm_count in (132, 4):
        with cutegen.configure(sm_count=sm_count):
            assert torch.equal(groups.run(layout), groups.product().bfloat16())


@each_layout
@pytest.mark.parametrize(
    "counts", [[9000, 3, 4500], [i * i % 7 * (i % 5 == 0) for i in range(1100)], [0, 0, 5]],
    ids=["long", "many", "late"],
)  # fmt: skip
@pytest.mark.native(when=lambda x: x.layout == "offsets")
def test_long_and_many_groups(layout, counts):
    groups = Groups.of(counts, 264, 128)
    assert torch.equal(groups.run(layout), groups.product().bfloat16())


@pytest.mark.usefixtures("each_grouped_kernel")
def test_any_height_gives_the_dense_kernels_bits():
    groups = Groups.of(UNEVEN, 384, 1024, operands.random)
    with cutegen.configure(batch_invariant=True):
        dense = torch.cat([cutegen.blockwise_gemm(*each) for each in groups.each()])
    assert same_bits(groups.run("offsets"), dense)
    assert (dense - groups.product()).norm() <= 2.5e-3 * groups.product().norm()


@pytest.mark.native
def test_fp16_and_true_fp32_scales():
    groups = Groups.of([3, 200], 128, 128)
    for tensor, value in zip(groups[:4], (1, 0.75, 1, 0.75), strict=True):
        tensor.fill_(value)
    assert (groups.run("offsets", torch.half) == 72).all()


@pytest.mark.native
def test_nan_in_unused_rows_changes_no_bit():
    groups = Groups.of([0, 1, 5, 128], 256, 512, operands.random)
    arguments, used = groups.laid_out("masked_m")
    clean = {
        name: arguments[name].float().nan_to_num(1).to(arguments[name].dtype)
        for name in ("a", "a_scale")
    }
    expected = cutegen.grouped_blockwise_gemm(**arguments | clean)[used]
    assert same_bits(groups.run("masked_m"), expected)


@pytest.mark.usefixtures("each_grouped_kernel")
def test_a_tile_of_every_height_stops_at_its_groups_end():
    heights = torch.randperm(129, generator=torch.manual_seed(0)).tolist()
    groups = Groups.of(heights, 392, 384)
    arguments, used = groups.laid_out("masked_m", 128)
    for sm_count in (132, 4):
        out = torch.full((129, 128, 392), 7, dtype=torch.bfloat16, device="cuda")
        with cutegen.configure(sm_count=sm_count):
            cutegen.grouped_blockwise_gemm(**arguments, out=out)
        assert torch.equal(out[used], groups.product().bfloat16())
        assert (out[~used] == 7).all()


@pytest.mark.parametrize("capacity", [8, 16, 100, 300])
@pytest.mark.native
def test_no_group_writes_into_another(capacity):
    groups = Groups.of([capacity, 0, capacity - 1, 1], 136, 256)
    arguments, used = groups.laid_out("masked_m", capacity)
    rows, buffer = framed(torch.full((4 * capacity, 136), 7, dtype=torch.bfloat16, device="cuda"))
    out = cutegen.grouped_blockwise_gemm(
        **arguments, out=rows.unflatten(0, (capacity, 4)).transpose(0, 1)
    )
    assert torch.equal(out[used], groups.product().bfloat16())
    assert (out[~used] == 7).all()
    assert frame_is_intact(buffer)


@each_layout
@pytest.mark.native
def test_any_strides_and_index_type(layout):
    groups = Groups.of([130, 7, 300], 256, 384)
    (arguments, used), expected = groups.laid_out(layout), groups.product().bfloat16()
    turned = {name: x.mT.contiguous().mT for name, x in arguments.items() if x.dim() > 1}
    for changes in (
        {name: turned[name] for name in ("a_scale", "b_scale")},
        {"a": turned["a"], layout: arguments[layout].long().repeat_interleave(2)[::2]},
        {"out": expected.new_empty(*used.shape, 257)[..., 1:], "expected_m": 0},
    ):
        assert torch.equal(cutegen.grouped_blockwise_gemm(**arguments | changes)[used], expected)
    with pytest.raises(cutegen.ArgumentError, match="weights are never copied"):
        cutegen.grouped_blockwise_gemm(**arguments | {"b": turned["b"]})


def test_empty_inputs():
    arguments, _ = Groups.of([0, 0], 64, 128).laid_out("offsets")
    assert cutegen.grouped_blockwise_gemm(**arguments).shape == (0, 64)
    arguments, _ = Groups.of([3, 4], 64, 128).laid_out("offsets")
    nothing = {name: x[..., :0] for name, x in arguments.items() if name != "offsets"}
    assert not cutegen.grouped_blockwise_gemm(**arguments | nothing).any()


@each_layout
@pytest.mark.usefixtures("each_grouped_kernel")
def test_nonsense_counts_stay_inside_the_tensors(layout):
    groups = Groups.of([128] * 7, 512, 256)
    arguments, used = groups.laid_out(layout)
    wild = torch.tensor([-5, 2**31 - 1, 90, -(2**31), 300, 7, 3, 150], dtype=torch.int32).cuda()
    counts = (
        wild.repeat_interleave(112) if layout == "m_indices" else wild[: len(arguments[layout])]
    )
    out, buffer = framed(torch.zeros(896, 512, dtype=torch.bfloat16, device="cuda"))
    cutegen.grouped_blockwise_gemm(**arguments | {layout: counts}, out=out.unflatten(0, used.shape))
    assert frame_is_intact(buffer)
    assert torch.equal(groups.run(layout), groups.product().bfloat16())


def test_offsets_are_64_bit():
    groups = Groups.of([130, 5, 140], 128, 128)
    arguments, used = groups.laid_out("masked_m")
    pool = torch.empty(3, 3 << 30, dtype=torch.uint8, device="cuda")
    arguments["out"] = torch.zeros(3, 140, 128, dtype=torch.bfloat16, device="cuda")
    for index, name in enumerate(("a", "a_scale", "b", "b_scale", "out")):
        tensor = arguments[name]
        place = pool[:, index << 20 :][:, : tensor[0].nbytes].view(tensor.dtype)
        arguments[name] = place.unflatten(1, tensor.shape[1:]).copy_(tensor)
    result = cutegen.grouped_blockwise_gemm(**arguments)
    assert torch.equal(result[used], groups.product().bfloat16())


def test_one_graph_serves_any_counts():
    groups, graph = Groups.of([100] * 4, 256, 256), torch.cuda.CUDAGraph()
    arguments, _ = groups.laid_out("offsets")
    with torch.cuda.graph(graph):
        out = cutegen.grouped_blockwise_gemm(**arguments)
    for counts in ([0, 399, 1, 0], [17, 0, 255, 128]):
        other = groups._replace(counts=counts)
        arguments["offsets"].copy_(other.laid_out("offsets")[0]["offsets"])
        graph.replay()
        assert torch.equal(out, other.product().bfloat16())


@pytest.mark.parametrize("graphs", [False, True], ids=["streams", "graphs"])
@pytest.mark.usefixtures("each_grouped_kernel")
def test_launches_that_overlap_share_no_counter(graphs):
    arguments, _ = Groups.of(UNEVEN, 1024, 1280, operands.random).laid_out("offsets")
    with cutegen.configure(sm_count=20):
        assert_overlapping_runs_agree(lambda: cutegen.grouped_blockwise_gemm(**arguments), graphs)


def test_waits_for_a_predecessor_that_signals_early():
    groups = Groups.of([300, 9, 200], 256, 256)
    (arguments, _), expected = groups.laid_out("offsets"), groups.product().bfloat16()
    for tensor in arguments.values():
        source, out = tensor.clone(), torch.zeros_like(expected)
        write_late(tensor.zero_(), source)
        assert torch.equal(cutegen.grouped_blockwise_gemm(**arguments, out=out), expected)


def test_opcheck_and_torch_compile():
    arguments, _ = Groups.of([30, 200], 256, 256).laid_out("offsets")

    def model(a_scale):
        operands = arguments | {"a_scale": a_scale}
        first = cutegen.grouped_blockwise_gemm(**operands, expected_m=100)
        return first + cutegen.grouped_blockwise_gemm(**operands, out=torch.empty_like(first))

    assert_traceable(model, arguments["a_scale"], ops=2)
    with pytest.raises(NotImplementedError, match="forward only"):
        cutegen.grouped_blockwise_gemm(
            **arguments | {"a_scale": arguments["a_scale"].requires_grad_()}
        ).sum().backward()
