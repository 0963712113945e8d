"""The cost model: memory, traffic and time of a training step, for all layouts and choices at once.

Every figure is an array of (layouts, choices), for one rank. Letters are as in `parallel`; e is a value's bytes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.config.layout import Layout
from shardwright.kernels.loss import chunk_tokens
from shardwright.parallel.activation import tiling
from shardwright.parallel.expert.dispatch import chance_of_visit
from shardwright.parallel.sequence.ring import HEAD_GROUPS
from shardwright.plan.choices import Choice, Job
from shardwright.plan.shape import Shape
from shardwright.runtime import accelerators
from shardwright.runtime.hardware import Hardware

OPERATORS = 60  # that a layer's forward issues
PASSES = 3  # over memory, for each byte that a layer keeps
SCANNING = 24  # bytes that PyTorch's own scans keep for each column of a recurrent mixer's layers
# Bytes that are read and written, plainly and by a fused kernel: to decode a quantized weight, and for a logit.
DECODING, SCORING = (14, 3), (40, 6)
HEADROOM = 0.92  # of a device's memory; the rest is for the driver, NCCL and fragmentation
# How many times a prediction the truth may be: of a dry run's peak, and of the cost model's activations.
DRY_RUN_MARGIN, MODEL_MARGIN = 1.05, 1.6
Array = Any


class Costs:
    """Predicts a step's memory under each layout and choice of options. `speed` predicts its time."""

    def __init__(
        self, shape: Shape, job: Job, hardware: Hardware, layouts: Sequence[Layout], choices: Sequence[Choice]
    ) -> None:
        self.shape, self.job, self.hardware, self.e = shape, job, hardware, 4 if job.dtype == "float32" else 2
        self.fused = accelerators.of(hardware.device).triton is not None
        axes = "ddp fsdp ring ulysses tensor between_blocks odysseus pp data sequence".split()
        columns = np.array([[getattr(layout, axis) for axis in axes] for layout in layouts], float).T[..., None]
        self.ddp, self.fsdp, self.ring, self.ulysses, self.t, self.between, ody, self.pp, self.data, self.seq = columns
        values = [
            (c.zero, c.grad_checkpoint, c.keep_attention, bool(c.activation_offload), c.cpu_offload, c.micro_batch_size)
            for c in choices
        ]
        self.zero, self.again, self.keeps, self.spills, self.on_host, micro = np.array(values, float).T[:, None]
        share = np.ceil(job.batch_size / self.data)
        self.rows, self.ody = np.minimum(micro, share), ody > 1
        self.count = np.ceil(share / self.rows)  # micro-batches
        self.tokens = self.rows * job.length / self.seq
        self.shard = np.where(self.zero > 0, self.fsdp * self.seq, 1)
        self.layers = np.ceil(shape.layers / self.pp)
        self.used = shape.attention / self.t + shape.mlp / np.where(self.ody, 1, self.t) + shape.other
        self.stored = (
            np.where(self.ody & (self.zero > 0), self.used - shape.mlp * (1 - 1 / self.t), self.used) / self.shard
        )
        self._spread_experts(np.array([[layout.expert] for layout in layouts]))
        self.head = shape.vocabulary * shape.width / self.t
        self.outer = np.where(self.pp > 1, self.head, shape.outer / self.t)
        self.parameters = self.layers * self.stored + self.outer / self.shard
        self.trains = not (job.frozen or shape.adapters)  # the model's own weights
        self.adapters = self.layers * shape.adapters / self.shard
        self.held_bytes = self.e * (1 - shape.quantized) + shape.quantized_bytes  # for each frozen weight of a layer
        self._memory()
        # Without a shard axis, the stages differ only in name; and a choice that changes nothing is listed once.
        idle = (self.zero != 3) & (self.fsdp * self.seq * np.where(self.ody, 2, 1) == 1)
        self.valid = ~(idle & ("zero" not in job.fixed)) & ((micro < 2 * share) | ("micro_batch_size" in job.fixed))

    def _spread_experts(self, ranks: Array) -> None:
        s, beyond = self.shape, ranks // self.t.astype(int)
        held = np.ceil(s.expert_count / ranks)
        self.experts = s.experts * held / max(1, s.expert_count)
        self.expert_shard = self.shard / np.gcd(beyond, self.shard.astype(int))
        self.expert_replicas = self.data * self.seq / beyond / self.expert_shard
        self.dense, self.used = self.used, self.used + self.experts
        self.stored = self.stored + self.experts / self.expert_shard
        self.dispatch = beyond * self.between  # the ranks that exchange tokens
        self.visits = chance_of_visit(s.expert_count, held, s.top_k)
        self.routed = s.experts * s.top_k / max(1, s.expert_count) / self.t  # a rank's weights for a token

    def _memory(self) -> None:
        s, e, tokens, trains = self.shape, self.e, self.tokens, self.trains
        own = tokens / self.between
        attended = tokens / self.t * s.heads * s.head_width * e
        dense, norms = tokens / self.t * s.mlp / s.width * 4 / 3 * e, 2 * own * s.width * (4 + e)
        mlp = dense + (own * s.other_used + tokens * self.routed) / s.width * 4 / 3 * e
        mlp = mlp + tokens / self.t * s.top_k * s.routed_width * e
        mlp = mlp + own * s.recurrent / s.width * SCANNING
        inputs = tokens * s.width * e * np.where(self.ody, 1 + 1 / self.t, 2)
        self.layer_bytes = norms + inputs + 2 * attended * (1 + s.kv_heads / max(1, s.heads)) + mlp
        checkpoints = own * s.width * e + attended * self.keeps
        flying = np.minimum(self.count, self.pp) * self.layers
        kept = np.where(self.again, checkpoints * (1 - self.spills), self.layer_bytes) * flying
        working = (
            np.where(self.again, self.layer_bytes - mlp * 0.5 + 4 * attended, mlp / 2) + 2 * checkpoints * self.spills
        )
        # A checkpointed block holds one tile of its norms and its MLP, but under tp.
        tiled = self.again * (self.between == self.t)
        tile = tiling.tile_tokens(int(max(s.width, s.mlp / s.width / 3)), self.hardware.device)
        gathered = ~self.ody * (tokens - own) * s.width * e
        working = working - tiled * (norms + dense * 0.5 + gathered) * np.maximum(0, 1 - tile / own)
        # On an accelerator, the ring keeps two buffers each for keys, values and their float32 gradients all through a
        # step. Under offload it passes a few heads at a time.
        relayed = (self.ring > 1) * (self.hardware.device != "cpu") * tokens / self.t * s.kv_heads * s.head_width
        kept = kept + relayed * 4 * (e + 4) / np.where(self.spills, min(HEAD_GROUPS, max(1, s.kv_heads)), 1)
        logits = np.minimum(tokens, chunk_tokens(s.vocabulary, self.hardware.device)) * s.vocabulary / self.t
        logits = logits * (e if self.fused else 4 + e)
        trained = self.parameters * trains + self.adapters * (not self.job.frozen)
        weights = (
            4 * self.parameters if trains else self.layers * self.stored * self.held_bytes + self.outer / self.shard * e
        )
        weights, state = weights + 4 * self.adapters, trained * (1 - self.on_host)
        copied = (self.shard > 1) | (self.on_host > 0) | self.ody
        held = np.where(copied & (self.zero == 3), 3, self.layers * (copied | (e < 4 and trains)))
        experts_copied = (self.expert_shard > 1) | (self.on_host > 0)
        experts_held = np.where(
            experts_copied & (self.zero == 3), 3, self.layers * (experts_copied | (e < 4 and trains))
        )
        if s.quantized:  # two layers are decoded at most, and the next one's bytes are on their way
            held = experts_held = np.array(2 + self.held_bytes / e)
        buffers = e * (held * self.dense + experts_held * self.experts + self.outer * (copied | (e < 4 and trains)))
        buffers = buffers + trains * (self.head * (4 + e) + 8 * (self.dense * copied + self.experts * experts_copied))
        buffers = buffers + s.adapters * (8 + e * np.where(copied & (self.zero == 3), 3, self.layers))
        gradients = 4 * state
        # Held towers are gathered whole. If they are trained, so is their gradient, and the features have one too.
        moves = s.towers_held and not self.job.frozen
        shards = s.towers_held * (16 if trains else e) / self.shard * (1 - self.on_host)
        features = s.streams * s.width * e * tokens * self.count * (2 + moves)
        self.for_images = s.towers * (e + shards + e * (moves and trains)) + features
        self.memory = {
            "weights": weights * (1 - self.on_host) + self.for_images,
            # With one micro-batch, gradients arrive as activations leave.
            "gradients": np.where(self.count > 1, gradients, np.maximum(0, gradients - kept)),
            "optimizer": 8 * state,
            "activations": kept + np.maximum(working, logits + 4 * tokens * s.width * e) + buffers,
        }
        self.peak: Array = sum(self.memory.values())
        self.host = (weights + 12 * trained) * self.on_host + checkpoints * flying * self.spills * (
            self.hardware.device != "cpu"
        )
        self.fits = (self.peak <= HEADROOM * self.hardware.memory) & (self.host <= self.hardware.host_memory)

    def _sending(self, size: Array, ranks: Array, stride: Array, calls: Array, pools: bool = True) -> Array:
        """Seconds for `size` bytes among ranks that are `stride` apart."""
        h = self.hardware
        together = np.clip(h.ranks_per_host // stride, 1, ranks) if pools else 1
        inside = stride * ranks <= h.ranks_per_host
        outer = np.where(
            together > 1, np.minimum(h.bandwidth_within, together * h.bandwidth_between), h.bandwidth_between
        )
        hops = np.minimum(ranks - 1, 4 * np.log2(ranks)) if pools else ranks > 1
        latency = calls * hops * np.where(inside, h.latency_within, h.latency_between)
        return size / np.where(inside, h.bandwidth_within, outer) / h.link_share + latency

    def speed(self) -> tuple[Array, Array]:
        """Returns a step's seconds, and the bytes that a rank sends in it."""
        s, h, e, tokens, t, trains = self.shape, self.hardware, self.e, self.tokens, self.t, self.trains
        rate, attends = h.rate(e), self.again * (1 - self.keeps)
        # On a CPU the cores that compute also move the data, so nothing hides behind anything.
        overlapped = np.add if h.device == "cpu" else np.maximum
        weights = (s.attention + s.mlp) / t + s.other_used / self.between + self.routed
        multiplying = 2 * tokens * weights * (2 + trains + self.again) / (rate * h.matmul_share)
        heads, kv_heads = (np.ceil(count / (self.ulysses * t)) for count in (s.heads, s.kv_heads))
        attention_flops = 4 * self.rows * s.pairs(self.job.length) / self.ring * heads * s.head_width
        attending = attention_flops * (3.5 + attends) / (rate * h.attention_share)
        # Each expert gets few tokens, so reading its weights counts too.
        streaming = (self.layer_bytes * PASSES + self.experts * e) * (3 + self.again) / h.memory_bandwidth
        streaming = streaming + 2 * DECODING[self.fused] * s.quantized * self.used / h.memory_bandwidth

        def share(ranks: Array) -> Array:
            return 1 - 1 / ranks

        ring = (self.ring - 1) * tokens * self.ulysses * 2 * kv_heads * s.head_width * (e * (2 + attends) + 4)
        ulysses = (
            share(self.ulysses) * tokens * self.ulysses * 2 * (heads + kv_heads) * s.head_width * e * (2 + self.again)
        )
        reductions = np.where(self.ody, 1, 2) * (2 + self.again)
        tensor = 2 * share(t) * tokens * s.width * e * reductions
        regrouping = bool(s.heads) * ((s.heads % t > 0) | (s.kv_heads % t > 0))
        tensor = tensor + regrouping * tokens * s.head_width * e * 4 * (2 + self.again) * share(t)
        own, holders = tokens / self.between, self.seq * self.between
        dispatched = (self.dispatch - 1) * own * self.visits * 2 * s.routed_width * e * (2 + self.again)
        scanned = share(holders) * own * s.recurrent / s.width * 3 / 4 * e * (2 + self.again)
        gathers = np.where((self.zero == 3) | bool(s.quantized), 2, 1 / self.count)
        moving = self.held_bytes * gathers + 4 * trains
        zero = (self.used - self.stored) * moving + share(self.shard) * s.adapters * (e * gathers + 4)
        spread = np.where(self.ody & (self.zero > 0), self.shard * t, self.shard)
        replicas = self.data * self.seq / self.shard
        own_experts = self.layers * self.experts / self.expert_shard
        summed = (
            8 * trains * (share(replicas) * (self.parameters - own_experts) + share(self.expert_replicas) * own_experts)
        )
        summed = summed + 8 * share(replicas) * self.adapters
        outer = share(self.shard) * self.outer * (e / self.count + 4 * trains) + 4 * share(t) * tokens * s.width * e
        stage = (self.pp > 1) * tokens / self.between * s.width * e * np.minimum(2, self.pp - 1)

        ringing = self._sending(ring, self.ring, t * self.ulysses, 3 * (self.ring - 1), pools=False)
        compute = overlapped(
            multiplying + overlapped(attending, ringing) + streaming, OPERATORS * (3 + self.again) * h.operator_seconds
        )
        blocking = self._sending(ulysses, self.ulysses, t, 4 + 2 * self.again, pools=False) + self._sending(
            tensor, t, 1, 2 * reductions + 8 * regrouping
        )
        exchanges = 3 * (2 + self.again) * bool(s.experts)
        blocking = blocking + self._sending(dispatched, self.dispatch, t / self.between, exchanges, pools=False)
        blocking = blocking + self._sending(scanned, holders, t / self.between, 6 * bool(s.recurrent), pools=False)
        background = self._sending(zero, spread, np.where(self.ody, 1, t), 2 + (self.zero == 3))
        background = overlapped(
            background, self._sending(summed / self.layers / self.count, replicas, t * self.shard, 2 / self.count)
        )
        offloading = (
            self.on_host * self.stored * 8 + self.spills * 2 * tokens / self.between * s.width * e
        ) / h.host_bandwidth
        packing = 3 * moving * (self.dense * (spread > 1) + self.experts * (self.expert_shard > 1))
        summing = (self.dense / self.shard + self.experts / self.expert_shard) * 12 * ((e < 4) + 1.0 * (self.count > 1))
        copying = (packing + summing * trains) / h.memory_bandwidth
        layer = overlapped(compute + blocking + copying, background) + offloading
        head = (
            2 * tokens * self.head * (2 + trains) / (rate * h.matmul_share)
            + tokens * s.vocabulary / t * SCORING[self.fused] / h.memory_bandwidth
        )
        ends = head + self._sending(outer, np.maximum(self.shard, t), 1, 4)
        # Stages are balanced to the nearest layer, with the head on the last.
        last = np.maximum(1, np.round((s.layers + ends / layer) / self.pp - ends / layer))
        slowest = np.maximum(last * layer + ends, np.ceil((s.layers - last) / np.maximum(1, self.pp - 1)) * layer)
        slowest = slowest + self._sending(stage, self.pp, self.job.ranks / self.pp, 2, pools=False)
        updating = self.parameters * 32 * trains / np.where(self.on_host, h.host_bandwidth, h.memory_bandwidth)
        seconds = (self.count + self.pp - 1) * slowest + updating
        return seconds, self.count * (
            self.layers * (ring + ulysses + tensor + zero + dispatched + scanned) + outer + stage
        ) + summed
