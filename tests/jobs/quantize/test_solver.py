import pytest
import torch

from shardwright.config.recipe import SCHEMES, Group
from shardwright.config.rounding import Rounding
from shardwright.errors import ShardwrightError
from shardwright.formats.matrices import Grid
from shardwright.formats.numbers import Scaling
from shardwright.jobs.quantize import grid, matrix, refinement, search, solver, stages
from shardwright.jobs.quantize.moments import Inputs, Moments
from shardwright.runtime.comm import collectives


def problem(rows=24, size=160, tokens=400):
    generator = torch.Generator().manual_seed(0)
    weight, mixing, x = (torch.randn(n, size, generator=generator) for n in (rows, size, tokens))
    return weight, x @ (mixing / 20 + torch.eye(size)) * torch.rand(size, generator=generator)


def every_code(rounding):
    if not rounding.floating:
        return torch.arange(2**rounding.bits) - 2 ** (rounding.bits - 1)
    if rounding.bits == 8:
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    return torch.tensor([sign * x for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6) for sign in (1, -1)])


def as_in_the_paper(weight, hessian, found, order):
    """Optimal brain quantization in float64: round a column, move the rest by the inverse Hessian, strike it out."""
    w, h = weight.double(), hessian.double()
    inverse = torch.linalg.inv(h + 0.01 * h.diagonal().mean() * torch.eye(len(h)))
    codes, allowed = torch.zeros_like(w), every_code(found.scaling.rounding).double()
    for k in order:
        scale, zero = (x[:, k // found.tile[1]].double() for x in (found.scales, found.zeros))
        codes[:, k] = allowed[(w[:, k, None] / scale[:, None] + zero[:, None] - allowed).abs().argmin(1)]
        w = w - torch.outer((w[:, k] - (codes[:, k] - zero) * scale) / inverse[k, k], inverse[k])
        inverse = inverse - torch.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    return codes


GROUPS = [
    Group().sized(32),
    Group(weights=Rounding(symmetric=False, size=16)),
    Group(ordered=False).sized(32),
    Group().sized("channel"),
    Group(weights=Rounding(8, size=32)),
    *(Group("gptq", *SCHEMES[name]) for name in ("FP8_DYNAMIC", "NVFP4", "MXFP4")),
]


def solved(group):
    weight, x = problem()
    hessian, scaling = x.T @ x, Scaling.of([weight], group.weights, torch.bfloat16)
    found = grid.fit(weight, hessian.diagonal(), (1, group.weights.size or 160), group, scaling)
    factor = solver.factorize(hessian, 0.01, group.ordered)
    return weight, x, found, factor, *solver.solve(weight, found, factor, {})


def assert_sound(weight, x, found, codes, squares):
    assert torch.equal(found.scales, found.scaling.nearest(found.scales))
    assert torch.isin(found.format.decode(codes), every_code(found.scaling.rounding).float()).all()
    torch.testing.assert_close(squares, (x @ (weight - found.values(codes)).T).square().sum(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("group", GROUPS)
def test_the_blocked_solver_is_the_direct_algorithm(group):
    weight, x, found, _, codes, squares = solved(group)
    order = x.square().sum(0).argsort(descending=True) if group.ordered else range(160)
    assert torch.equal(found.format.decode(codes).double(), as_in_the_paper(weight, x.T @ x, found, order))
    assert_sound(weight, x, found, codes, squares)


@pytest.mark.parametrize("group", [group for group in GROUPS if group.weights.bits == 4])
def test_refining_lowers_the_error_and_stays_on_the_grid(group):
    weight, x, found, factor, codes, squares = solved(group)
    before = squares.sum()
    refinement.refine(weight, codes, squares, found, factor, {})
    assert squares.sum() < 0.99 * before
    assert_sound(weight, x, found, codes, squares)


def searched(group, shrinkage=0):
    weight, x = problem()
    factor = solver.factorize(x.T @ x, 0.01, group.ordered, group.weights.size, shrinkage)
    return weight, x, factor, *search.solve(weight, factor, group, Scaling.of([weight], group.weights, torch.half), {})


@pytest.mark.parametrize("group", [group for group in GROUPS if group.weights.bits == 4 and group.weights.size])
def test_the_search_solves_on_better_scales_than_those_chosen_beforehand(group, monkeypatch):
    weight, x, factor, found, codes, squares = searched(group)
    direct = as_in_the_paper(weight, x.T @ x, found, factor.order.flip(0))
    assert torch.equal(found.format.decode(codes).double(), direct)
    assert_sound(weight, x, found, codes, squares)
    before = grid.fit(weight, x.square().sum(0), found.tile, group, found.scaling)
    assert squares.sum() < solver.solve(weight, before, factor, {})[1].sum()
    monkeypatch.setitem(search.VALUES_AT_ONCE, "cpu", 1)
    assert torch.equal(searched(group)[4], codes)


def test_the_reported_error_leaves_out_the_shrinkage():
    weight, x, factor, found, codes, squares = searched(GROUPS[0], 0.3)
    assert_sound(weight, x, found, codes, squares)
    refinement.refine(weight, codes, squares, found, factor, {})
    assert_sound(weight, x, found, codes, squares)


@pytest.mark.parametrize("rows", [24, 500])
def test_the_strips_make_the_whole_hessian_and_drift(rows):
    weight, x = problem(rows, 450)
    y, moments = x.roll(1, 1), Moments(weight)
    for part in zip(x.split(150), y.split(150), strict=True):
        moments.add(Inputs(*part))
    hessian, drift = moments.total(slice(3, 9))
    torch.testing.assert_close(hessian, x.T @ x, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(drift, weight[3:9] @ (y - x).T @ x, rtol=1e-4, atol=1e-2)


def test_tokens_that_come_with_the_originals_inputs_stand_for_the_others():
    weight, x = problem()
    y, moments = x.roll(1, 1), Moments(weight)
    moments.add(Inputs(x, y))
    moments.add(Inputs(x))
    torch.testing.assert_close(moments.total(slice(None))[1], 2 * weight @ (y - x).T @ x, rtol=1e-4, atol=1e-2)


def quantized(weight, x, y=None, **recipe):
    group = Group(**recipe).sized(32)
    matrices = matrix.Matrices({"up": weight}, False, group, torch.float32, collectives.ALONE)
    matrices.observe([Inputs(x, y)])
    ((result, report),) = matrices.solve({})
    assert result.scales.isfinite().all()
    assert result.scales.all()
    return result.dequantized(torch.float32), report


def test_each_refinement_lowers_the_error_of_the_output():
    weight, y = problem()
    x = y + 0.1 * y.roll(1, 1)
    recipes = [{"method": "rtn", "searched": False}, {"searched": False}, {}]
    errors = [(x @ (quantized(weight, x, **recipe)[0] - weight).T).norm() for recipe in recipes]
    assert errors == sorted(set(errors), reverse=True)
    plain, corrected = quantized(weight, x)[0], quantized(weight, x, y, method="gptaq")[0]
    assert (x @ corrected.T - y @ weight.T).norm() < 0.9 * (x @ plain.T - y @ weight.T).norm()


def test_shrinking_the_hessian_of_few_tokens_lowers_the_error_on_others(monkeypatch):
    weight, x = problem(tokens=2000)
    errors = []
    for shrinkage in (matrix.SHRINKAGE, 0):
        monkeypatch.setattr(matrix, "SHRINKAGE", shrinkage)
        errors.append((x[200:] @ (quantized(weight, x[:200], x[:200], method="gptaq")[0] - weight).T).norm())
    assert errors[0] < 0.95 * errors[1]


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


def test_a_token_with_an_emphasis_of_two_counts_as_four():
    weight, x = problem()
    emphasis, found = torch.ones(len(x)).index_fill(0, torch.tensor(0), 2), []
    for given, weights in (x, emphasis), (torch.cat([x, x[:1].repeat(3, 1)]), None):
        moments = Moments(weight, adds=True)
        moments.add(Inputs(given, given.roll(1, 1), given[:, :24], weights))
        found.append((*moments.total(slice(0, 24)), moments.mass))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-2)


def heads_that_one_direction_rules(count=3, width=8):
    directions = torch.randn(count, width, 1, generator=torch.Generator().manual_seed(1))
    return 30 * directions @ directions.mT + torch.eye(width)


def test_a_stage_for_each_row_is_gptq_across_the_rows():
    weight, hessians = torch.nn.functional.normalize(problem()[0]), heads_that_one_direction_rules()
    group = Group().sized(32)
    fixed = grid.fit(weight, None, (1, 32), group, Scaling.of([weight], group.weights, torch.float32))
    fixed.scales.fill_(0.04)

    def nearest(rows):
        some = Grid(fixed.scales[: len(rows)], fixed.zeros[: len(rows)], fixed.tile, fixed.scaling)
        return some, some.nearest(rows)

    found, codes = stages.solve(weight, hessians, 8, nearest)
    across = Grid(torch.full((160, 1), 0.04), torch.zeros(160, 1), (1, 8), fixed.scaling)
    for head, ours, hessian in zip(weight.split(8), found.format.decode(codes).split(8), hessians, strict=True):
        direct = as_in_the_paper(head.T, hessian, across, hessian.diagonal().argsort(descending=True))
        assert torch.equal(ours.double(), direct.T)


@pytest.mark.parametrize("group", [group for group in GROUPS if stages.suit(group)] + [Group("gptaq").sized(32)])
def test_stages_lower_the_error_that_the_heads_feel_and_report_the_plain_one(group):
    (weight, x), hessians, felt = problem(), heads_that_one_direction_rules(), []
    for heads in [], [hessians], [hessians * 0]:
        matrices = matrix.Matrices({"k": weight}, False, group, torch.float32, collectives.ALONE, heads)
        matrices.observe([Inputs(x)])
        ((result, report),) = matrices.solve({})
        change = (result.dequantized(torch.float32) - weight) @ x.T
        assert report.error == pytest.approx(change.square().mean().sqrt().item(), rel=1e-3)
        felt.append((change.view(3, 8, -1) * (hessians @ change.view(3, 8, -1))).sum().item())
    assert felt[1] < 0.3 * felt[0]
    assert felt[2] == pytest.approx(felt[0], rel=1e-3)
