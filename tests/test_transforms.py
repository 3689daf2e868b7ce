"""Transforms that run with the model: compressed-tensors' matrices and AWQ's activation scales."""

import pickle

import pytest
import stand_ins
import torch
import writers
from writers import AWQ, EXPERTS, LAYER, SIZE, compressed, group, one_layer

from cutegen import ArgumentError, CheckpointError, nn

BLOCK = 32
DOWN = f"{LAYER}.mlp.down_proj"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    torch.manual_seed(0)
    stand_ins.plain_ops(monkeypatch)


def sylvester(size):
    """Entry (i, j) is -1 if i and j share an odd number of bits."""
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs)


def whole(block):
    return torch.block_diag(*[block] * (SIZE // len(block)))


def settings(*locations, targets="Linear", inverse=False, ignore=(), **options):
    common = {"targets": targets, "inverse": inverse, "ignore": list(ignore)}
    own = {
        "type": "hadamard",
        "head_dim": BLOCK,
        "apply": [common | {"location": x} for x in locations],
    }
    return compressed(group("Linear"), transform_config={"config_groups": {"R": own | options}})


def assert_computes(layers, split, weight):
    """Check that the shards of a layer together multiply by this [N, K] weight."""
    x = torch.randn(3, SIZE).half()
    parts = x.chunk(len(layers), 1) if split == "inputs" else [x] * len(layers)
    results = [layer(part).float() for layer, part in zip(layers, parts, strict=True)]
    got = sum(results) if split == "inputs" else torch.cat(results, 1)
    expected = x.float() @ weight.T
    assert (got - expected).norm() < 2e-3 * expected.norm()


def shards(path, name, split, count=2):
    checkpoint = nn.Checkpoint(path)
    return [checkpoint.linear(name, split=split, rank=x, world_size=count) for x in range(count)]


@pytest.mark.parametrize("split", ["inputs", "outputs"])
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("kind", ["computed", "signed", "permuted", "random-matrix"])
def test_shards_rotate_their_inputs_and_outputs(kind, inverse, split, tmp_path):
    stored, order = sylvester(BLOCK) * torch.randn(BLOCK, 1).sign(), torch.randperm(BLOCK)
    options, tensors, matrix = {
        "computed": ({}, {}, sylvester(BLOCK)),
        "signed": ({"type": "random-hadamard"}, {"weight": stored}, stored),
        "permuted": (
            {"randomize": True},
            {"weight": stored, "perm": order},
            stored[order][:, order],
        ),
        "random-matrix": ({"type": kind}, {"weight": stored / 5}, stored / 5),
    }[kind]
    if kind != "random-matrix":
        matrix = (matrix.T if inverse else matrix) / BLOCK**0.5
    folder = one_layer(settings("input", "output", inverse=inverse, **options), writers.packed(8))
    # The matrices are tied, so only another layer's input has them.
    folder.tensors |= {f"first.R_input.{part}": x for part, x in tensors.items()}
    weight = whole(matrix).T @ folder.values["layer"] @ whole(matrix).T
    assert_computes(shards(folder.write(tmp_path), "layer", split), split, weight)


def test_a_layers_own_matrix_wins_and_an_ignored_layer_has_none(tmp_path):
    folder = one_layer(settings("input", ignore=["re:pl"], requires_grad=True), writers.packed(8))
    folder.put("a", writers.packed(8)).put("plain", writers.packed(8))
    folder.tensors |= {f"{x}.R_input.weight": torch.randn(BLOCK, BLOCK) for x in ("a", "layer")}
    checkpoint = nn.Checkpoint(folder.write(tmp_path))
    for name in ("a", "layer"):
        matrix = whole(folder.tensors[f"{name}.R_input.weight"]) / BLOCK**0.5
        assert_computes([checkpoint.linear(name)], "inputs", folder.values[name] @ matrix.T)
    assert type(checkpoint.linear("plain")) is nn.MarlinLinear


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"type": "random-hadamard"}, {}, r"no tensor layer\.R_input\.weight"),
        ({"requires_grad": True}, {}, r"no tensor layer\.R_input\.weight"),
        ({"randomize": True}, {}, r"no tensor layer\.R_input\.perm"),
        ({"randomize": True}, {"perm": torch.zeros(BLOCK).long()}, "not a permutation"),
        ({}, {"weight": torch.ones(8, 8)}, r"has shape \[8, 8\]"),
        ({}, {"weight": torch.full((BLOCK, BLOCK), torch.nan)}, "not finite"),
        ({}, {"perm": torch.arange(BLOCK)}, r"R_input\.perm, which cutegen would not use"),
        ({"head_dim": 48}, {}, "do not divide"),
        ({"type": "dct"}, {}, r"R\.type"),
    ],
)
def test_a_transform_that_cannot_be_read_is_named(options, tensors, message, tmp_path):
    folder = one_layer(settings("input", **options), writers.packed(8))
    folder.tensors |= {f"layer.R_input.{part}": x for part, x in tensors.items()}
    with pytest.raises(CheckpointError, match=message):
        nn.Checkpoint(folder.write(tmp_path)).linear("layer")


def test_what_cannot_carry_a_transform_is_refused(tmp_path):
    folder = writers.quantized("packed")
    transforms = settings("input", targets=["re:.*(q|down)_proj"])["transform_config"]
    folder.config["quantization_config"]["transform_config"] = transforms
    checkpoint = nn.Checkpoint(folder.write(tmp_path))
    with pytest.raises(CheckpointError, match=f"the input of {writers.Q_PROJ} at run time"):
        checkpoint.weight(writers.Q_PROJ)
    with pytest.raises(ArgumentError, match=r"leaves a rank 16 inputs .* multiple of 32"):
        checkpoint.linear(writers.Q_PROJ, split="inputs", world_size=8)
    for load in (
        lambda: checkpoint.experts(EXPERTS),
        lambda: nn.from_pretrained(tmp_path, device="cpu"),
    ):
        with pytest.raises(CheckpointError, match=r"the input of .*experts\.0\.down_proj"):
            load()
    folder = writers.in_floats("llama")
    folder.config["quantization_config"] = settings("output", targets=["Embedding"])
    with pytest.raises(CheckpointError, match=r"the output of model\.embed_tokens"):
        nn.from_pretrained(folder.write(tmp_path), device="cpu")


def test_a_model_rotates_layers_in_floats_too_and_keeps_one_matrix(tmp_path):
    folder = writers.in_floats("llama").put(DOWN, writers.packed(8))
    folder.config["quantization_config"] = settings("input", ignore=["lm_head"])
    model = nn.from_pretrained(folder.write(tmp_path), device="cpu", dtype=torch.float16)
    matrix, up = whole(sylvester(BLOCK)) / BLOCK**0.5, f"{LAYER}.mlp.up_proj"
    for name, weight in ((DOWN, folder.values[DOWN]), (up, folder.tensors[f"{up}.weight"].float())):
        assert_computes([model.get_submodule(name)], "inputs", weight @ matrix.T)
    assert sum(name.endswith("matrix") for name, _ in model.named_buffers()) == 1
    again = pickle.loads(pickle.dumps(model))
    again.load_state_dict(model.state_dict())
    torch.testing.assert_close(again.state_dict(), model.state_dict())


def scaled_starcoder(divisors):
    folder = writers.in_floats("starcoder2", use_bias=False).put(
        f"{LAYER}.mlp.c_proj", writers.awq()
    )
    folder.config["quantization_config"] = AWQ
    folder.tensors[f"{LAYER}.mlp.act.scales"] = divisors
    return folder


@pytest.mark.parametrize("split", ["inputs", "outputs"])
def test_awqs_scales_divide_the_input_of_the_layer_behind_the_activation(split, tmp_path):
    folder, name = scaled_starcoder(divisors := torch.rand(SIZE) + 0.5), f"{LAYER}.mlp.c_proj"
    assert_computes(
        shards(folder.write(tmp_path), name, split), split, folder.values[name] / divisors
    )
    mlp, x = nn.from_pretrained(tmp_path, device="cpu").model.layers[0].mlp, torch.randn(2, SIZE)
    torch.testing.assert_close(
        mlp.act(x), torch.nn.functional.gelu(x, approximate="tanh") / divisors
    )
    assert type(mlp.c_proj) is nn.MarlinLinear  # The model divides once.


@pytest.mark.parametrize(
    ("divisors", "message"), [(torch.rand(7), r"has shape \[7\]"), (torch.zeros(SIZE), "not zero")]
)
def test_awqs_scales_must_fit(divisors, message, tmp_path):
    with pytest.raises(CheckpointError, match=rf"act\.scales .*{message}"):
        nn.from_pretrained(scaled_starcoder(divisors).write(tmp_path), device="cpu")
