"""The comparison itself must notice each kind of miscompilation."""

import pytest
import torch

from against_eager import check, compiler, copy_with_aliasing


def double(x):
    return x * 2


def overwrites_a_neighbour(x):
    x.as_strided((1,), (1,), 0).fill_(9)
    return x * 2


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        (double, lambda x: x * 3, "output 0: "),
        (double, lambda x: (x * 2, x), "non-tensor outputs"),
        (double, lambda x: (x * 2).T.contiguous().T, "output 0 strides"),
        (double, overwrites_a_neighbour, "input 0 storage"),
        (double, lambda x: (x * 2, x.t_())[0], "input 0 layout"),
        (torch.clone, lambda x: x, "output 0 aliases"),
    ],
)
def test_notices(right, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(right, torch.randn(4, 3)[1:], compile=lambda _: wrong)


def test_notices_a_wrong_gradient():
    x = torch.randn(4, 3, requires_grad=True)[1:]
    with pytest.raises(AssertionError, match="input 0 grad"):
        check(double, x, compile=lambda _: lambda x: x + x.detach(), backward=True)


def test_notices_an_output_that_a_later_call_overwrites():
    x, y, out = (torch.randn(3) for _ in range(3))
    with pytest.raises(AssertionError, match="call 1, output 0 at the end"):
        check(double, x, then=[(y,)], compile=lambda _: lambda x: torch.mul(x, 2, out=out))


def test_leaves_the_module_and_its_arguments_alone():
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(3))
    x = -torch.rand(4, 3) - 1
    check(model, x, compile=compiler("aot_eager"), backward=True, twice=True)
    assert (x < 0).all()
    assert model[1].num_batches_tracked == 0


def test_copies_share_storage_only_with_each_other():
    base = torch.zeros(3, 4)
    row, column, bits = copy_with_aliasing((base[1], base[:, 2], base.view(torch.int32)))
    row.fill_(1)
    assert row._base is column._base
    assert column.tolist() == [0, 1, 0]
    assert bits.count_nonzero() == 4
    assert not base.any()
