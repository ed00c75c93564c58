"""What lesson 07 says of torch without showing it in a cell."""

import pytest
import torch


def test_an_in_place_method_is_recorded():
    w = torch.randn(3, requires_grad=True)
    w.clone().exp_().sum().backward()
    assert torch.allclose(w.grad, w.exp())


def test_a_buffer_that_requires_a_gradient_is_refused_even_with_plain_inputs():
    with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
        torch.exp(torch.ones(3), out=torch.ones(3, requires_grad=True))


def test_a_new_requires_grad_does_not_mend_a_cut():
    boxes = torch.randn(3, 4, requires_grad=True)
    with torch.no_grad():
        kept = torch.index_select(boxes, 0, torch.tensor([1]), out=torch.empty(0))
    kept.requires_grad_(True).sum().backward()
    assert boxes.grad is None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, properly):
        ctx.x = None if properly else x
        ctx.save_for_backward(*[x] * properly)
        return torch.mul(x, x, out=torch.empty_like(x))

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * (ctx.saved_tensors[0] if ctx.x is None else ctx.x), None


def gradient_after_a_write(properly):
    w = torch.tensor(1.0, requires_grad=True)
    x = w.clone()
    y = Square.apply(x, properly)
    x += 10
    return torch.autograd.grad(y, w)[0].item()


def test_only_save_for_backward_has_its_version_checked():
    assert gradient_after_a_write(properly=False) == 22
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient_after_a_write(properly=True)


@pytest.mark.filterwarnings("ignore:Input #0 requires gradient and is not a double")
def test_gradcheck_fails_a_right_formula_in_float32():
    x = torch.linspace(0.5, 3, 20, requires_grad=True)
    assert not torch.autograd.gradcheck(torch.exp, x, raise_exception=False)
    assert torch.autograd.gradcheck(torch.exp, x.double())


def test_a_write_through_out_is_counted_but_adds_no_history():
    buffer = torch.empty(3)
    torch.exp(torch.ones(3), out=buffer)
    assert buffer._version > 0
    assert buffer.grad_fn is None
