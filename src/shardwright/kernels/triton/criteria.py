"""Cross-entropy and KL divergence of logits (T, V), whose gradient overwrites them. A program takes one token.

Each has two passes over a token's logits. MEASURE writes the token's statistics, each a row of `stats` (count, T), and
DERIVE writes the gradient. One launch does both, unless ranks must exchange their statistics in between.
"""

import triton
import triton.language as tl

LEAST = tl.constexpr(-1e30)  # not -inf, whose differences would be NaN


@triton.jit
def _logits(row: tl.tensor, column: tl.tensor, V: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """After the model's scale and soft cap."""
    x = tl.load(row + column, column < V, 0).to(tl.float32) * SCALE
    if CAP is not None:  # tanh, by its series where the exponential would lose digits
        x /= CAP
        square, fading = x * x, tl.exp(-2 * tl.abs(x))
        near = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        x = CAP * tl.where(square < 0.0625, near, tl.where(x < 0, fading - 1, 1 - fading) / (1 + fading))
    return tl.where(column < V, x, LEAST)


@triton.jit
def _before_cap(errors: tl.tensor, x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP is not None:
        x = tl.maximum(x, -CAP) / CAP
        errors *= 1 - x * x
    return errors


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    stats: tl.tensor,
    stride: tl.tensor,
    V: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    MEASURE: tl.constexpr,
    DERIVE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The statistics are the largest logit, the log-sum-exp less that, and the label's logit or else 0."""
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    logits += token * stride
    label = tl.load(labels + token)
    if MEASURE:
        peak, mass = tl.full((), LEAST, tl.float32), tl.zeros((), tl.float32)
        for start in range(0, V, COLUMNS):
            x = _logits(logits, start + tl.arange(0, COLUMNS), V, SCALE, CAP)
            higher = tl.maximum(peak, tl.max(x, 0))
            mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 0)
            peak = higher
        excess, is_held = tl.log(mass), (label >= 0) & (label < V)
        tl.store(stats + token, peak)
        tl.store(stats + tokens + token, excess)
        picked = _logits(logits, tl.where(is_held, label, 0), V, SCALE, CAP)
        tl.store(stats + 2 * tokens + token, tl.where(is_held, picked, 0))
        tl.debug_barrier()  # before another warp overwrites the label's logit
    else:
        peak, excess = tl.load(stats + token), tl.load(stats + tokens + token)
    if DERIVE:
        for start in range(0, V, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            x = _logits(logits, column, V, SCALE, CAP)
            errors = tl.exp(x - peak - excess) - tl.where(column == label, 1.0, 0.0)
            tl.store(logits + column, _before_cap(errors, x, CAP), column < V)


@triton.jit
def kl_divergence(
    logits: tl.tensor,
    teacher: tl.tensor,
    stats: tl.tensor,
    stride: tl.tensor,
    teacher_stride: tl.tensor,
    V: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_SCALE: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    MEASURE: tl.constexpr,
    DERIVE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The statistics are the largest of the model's logits q and of the teacher's p, and with those subtracted, the
    sums of exp(q), exp(p) and exp(p) (p - q).
    """
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    logits += token * stride
    teacher += token * teacher_stride
    if MEASURE:
        q_peak, p_peak = tl.full((), LEAST, tl.float32), tl.full((), LEAST, tl.float32)
        q_mass, p_mass, gap = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        for start in range(0, V, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            q, p = _logits(logits, column, V, SCALE, CAP), _logits(teacher, column, V, TEACHER_SCALE, TEACHER_CAP)
            q_higher, p_higher = tl.maximum(q_peak, tl.max(q, 0)), tl.maximum(p_peak, tl.max(p, 0))
            q, p, q_drop, p_drop = q - q_higher, p - p_higher, q_peak - q_higher, p_peak - p_higher
            chances = tl.exp(p)
            gap = (gap + p_mass * (p_drop - q_drop)) * tl.exp(p_drop) + tl.sum(chances * (p - q), 0)
            q_mass = q_mass * tl.exp(q_drop) + tl.sum(tl.exp(q), 0)
            p_mass = p_mass * tl.exp(p_drop) + tl.sum(chances, 0)
            q_peak, p_peak = q_higher, p_higher
        tl.store(stats + token, q_peak)
        tl.store(stats + tokens + token, p_peak)
        tl.store(stats + 2 * tokens + token, q_mass)
        tl.store(stats + 3 * tokens + token, p_mass)
        tl.store(stats + 4 * tokens + token, gap)
    else:
        q_peak, p_peak = tl.load(stats + token), tl.load(stats + tokens + token)
        q_mass, p_mass = tl.load(stats + 2 * tokens + token), tl.load(stats + 3 * tokens + token)
    if DERIVE:
        for start in range(0, V, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            q, p = _logits(logits, column, V, SCALE, CAP), _logits(teacher, column, V, TEACHER_SCALE, TEACHER_CAP)
            errors = tl.exp(q - q_peak) * (1 / q_mass) - tl.exp(p - p_peak) * (1 / p_mass)
            tl.store(logits + column, _before_cap(errors, q, CAP), column < V)
