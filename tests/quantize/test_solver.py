import pytest
import torch

from shardwright.errors import ShardwrightError
from shardwright.quantize import grid, matrix, solver
from shardwright.quantize.moments import Moments
from shardwright.quantize.settings import Recipe


def problem(rows=24, size=160, tokens=400):
    generator = torch.Generator().manual_seed(0)
    weight, mixing, x = (torch.randn(n, size, generator=generator) for n in (rows, size, tokens))
    return weight, x @ (mixing / 20 + torch.eye(size)) * torch.rand(size, generator=generator)


def as_in_the_paper(weight, hessian, found, ordered):
    """Optimal brain quantization in float64: round a column, move the rest by the inverse Hessian, strike it out."""
    w, h = weight.double(), hessian.double()
    order = h.diagonal().argsort(descending=True) if ordered else range(len(h))
    inverse = torch.linalg.inv(h + 0.01 * h.diagonal().mean() * torch.eye(len(h)))
    codes = torch.zeros_like(w)
    for k in order:
        scale, zero = (x[:, k // found.tile[1]].double() for x in (found.scales, found.zeros))
        codes[:, k] = ((w[:, k] / scale).round() + zero).clamp(*found.format.limits)
        w = w - torch.outer((w[:, k] - (codes[:, k] - zero) * scale) / inverse[k, k], inverse[k])
        inverse = inverse - torch.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    return codes


@pytest.mark.parametrize(
    ("recipe", "group"),
    [(Recipe(), 32), (Recipe(symmetric=False), 16), (Recipe(ordered=False), 32), (Recipe(), 160), (Recipe(bits=8), 32)],
)
def test_the_blocked_solver_is_the_direct_algorithm(recipe, group):
    weight, x = problem()
    hessian = x.T @ x
    found = grid.fit(weight, hessian.diagonal(), (1, group), recipe, torch.bfloat16)
    codes, squares = solver.solve(weight, found, solver.factorize(hessian.clone(), 0.01, recipe.ordered), {})
    assert torch.equal(codes.double(), as_in_the_paper(weight, hessian, found, recipe.ordered))
    assert torch.equal(found.scales, found.scales.bfloat16().float())
    error = weight - (codes - found.zeros.repeat_interleave(group, 1)) * found.scales.repeat_interleave(group, 1)
    torch.testing.assert_close(squares, (x @ error.T).square().sum(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("rows", [24, 500])
def test_the_strips_make_the_whole_hessian_and_drift(rows):
    weight, x = problem(rows, 450)
    y, moments = x.roll(1, 1), Moments(weight, corrects=True)
    for part in zip(x.split(150), y.split(150), strict=True):
        moments.add(*part)
    hessian, drift = moments.total(slice(3, 9))
    torch.testing.assert_close(hessian, x.T @ x, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(drift, weight[3:9] @ (y - x).T @ x, rtol=1e-4, atol=1e-2)


def quantized(weight, x, y=None, **recipe):
    ((result, report),) = matrix.quantize({"up": weight}, False, [(x, y)], Recipe(group_size=32, **recipe), {})
    assert result.scales.isfinite().all()
    assert (result.scales > 0).all()
    return result.dequantized(torch.float32), report


def test_each_refinement_lowers_the_error_of_the_output():
    weight, y = problem()
    x = y + 0.1 * y.roll(1, 1)
    recipes = [{"method": "rtn", "searched": False}, {"searched": False}, {}]
    errors = [(x @ (quantized(weight, x, **recipe)[0] - weight).T).norm() for recipe in recipes]
    assert errors == sorted(set(errors), reverse=True)
    plain, corrected = quantized(weight, x)[0], quantized(weight, x, y, method="gptaq")[0]
    assert (x @ corrected.T - y @ weight.T).norm() < 0.9 * (x @ plain.T - y @ weight.T).norm()


def test_a_singular_hessian_gets_more_damping_and_a_dead_column_keeps_its_weight():
    weight, x = problem()
    x[:, 7], weight[0] = 0, 0
    values, report = quantized(weight, x[:4].repeat(8, 1), damping=0.0)
    assert (report.method, report.damping, report.note) == ("gptq", 0.01, "it needed more damping")
    assert (values[:, 7] - weight[:, 7]).norm() < 0.3 * weight[:, 7].norm()


def test_where_no_damping_helps_it_rounds_and_says_so(monkeypatch):
    weight, x = problem()
    assert solver.factorize(torch.tensor([[1.0, 9], [9, 1]]), 0.01, True) is None
    assert quantized(weight, x * 0)[1].note == "its input was all zero"
    monkeypatch.setattr(solver, "factorize", lambda *_: None)
    values, report = quantized(weight, x)
    assert (report.method, report.note) == ("rtn", "no damping made its Hessian definite")
    assert torch.equal(values, quantized(weight, x, method="rtn")[0])


def test_an_infinite_activation_or_weight_names_the_layer():
    weight, x = problem()
    with pytest.raises(ShardwrightError, match="the input of up is not finite"):
        quantized(weight, x.index_fill(0, torch.tensor(3), torch.inf))
    with pytest.raises(ShardwrightError, match="the weight of up is not finite"):
        quantized(weight.index_fill(0, torch.tensor(3), torch.nan), x)
