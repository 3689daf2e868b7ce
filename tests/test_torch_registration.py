"""What registering gives every op, shown on two ops that run on the CPU."""

import pytest
import torch
from torch.autograd import forward_ad

import cutegen
from cutegen.ops import _library

addresses = []


def _fill(first, second, x):
    addresses.append(first.data_ptr())
    first.copy_(x), second.add_(2 * x)


FILL = _library.register(
    "example_fill(Tensor(a!) first, Tensor(b!) second, Tensor x) -> ()", _fill, lambda *_: None
)
DOUBLE = _library.register("example_double(Tensor x) -> Tensor", lambda x: 2 * x, torch.empty_like)

# Each gives two views of a pool [2 * n, 2, n, 4].
VIEWS = {
    "interleaved": lambda pool: pool.unbind(1),
    "halves": lambda pool: pool.chunk(2),
    "ends": lambda pool: (pool[1:3], pool[-2:]),
    "columns": lambda pool: (pool[..., :2].transpose(0, 2), pool[..., 2:].transpose(0, 2)),
    "reinterpreted": lambda pool: pool.view(torch.int32).unbind(1),
}


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_a_compiled_op_writes_to_the_views_that_it_was_given(views, dynamic, grad_mode):
    def write(pool, x):
        FILL(*views(pool), x)

    torch.compiler.reset()
    compiled = torch.compile(write, fullgraph=True, dynamic=dynamic)
    for n, layer in ((3, 1), (3, 2), (5, 0), (6, 1)):
        with grad_mode():
            got, wanted = (torch.zeros(3, 2 * n, 2, n, 4) for _ in range(2))
            like = views(got[layer])[0]
            x = torch.randint(1, 99, like.shape).to(like.dtype)
            write(wanted[layer], x), compiled(got[layer], x)
        assert torch.equal(got, wanted)
        assert addresses[-1] == like.data_ptr() or like.dtype != got.dtype, "the pool was copied"


def test_a_compiled_op_writes_to_views_of_a_tensor_that_the_graph_made():
    def write(x):
        pool = x.new_zeros(2, *x.shape)
        FILL(pool[1], pool[0], x)
        return pool

    compiled = torch.compile(write, fullgraph=True, dynamic=True)
    for x in (torch.randn(5, 7), torch.randn(9, 3)):
        assert torch.equal(compiled(x), torch.stack([2 * x, x]))


def test_a_forward_mode_tangent_is_refused():
    x = torch.ones(3)
    with pytest.raises(cutegen.ArgumentError, match="x has a forward-mode tangent"):
        torch.func.jvp(DOUBLE, (x,), (x,))
    with forward_ad.dual_level():
        with pytest.raises(cutegen.ArgumentError, match="x has a forward-mode tangent"):
            FILL(x.clone(), x.clone(), forward_ad.make_dual(x, x))
        assert torch.equal(DOUBLE(x), 2 * x)


def test_a_backward_pass_raises():
    y = DOUBLE(torch.ones(3, requires_grad=True))
    with pytest.raises(NotImplementedError, match="forward only"):
        y.sum().backward()
    with pytest.raises((NotImplementedError, RuntimeError)):
        torch.func.grad(lambda x: DOUBLE(x).sum())(torch.ones(3))


def test_negated_views_are_read_by_value_and_never_written():
    x, first, second = torch.arange(3.0), torch.zeros(3), torch.zeros(3)
    FILL(first, second, torch._neg_view(x))
    assert torch.equal(first, -x) and torch.equal(DOUBLE(torch._neg_view(x)), -2 * x)
    with pytest.raises(cutegen.ArgumentError, match="second is a lazily negated view"):
        FILL(first, torch._neg_view(second), x)
