"""Under torchrun: trains with a peer on random tokens with float32 weights, and prints its figures as JSON. None of our code is in it."""

import argparse
import json
import os
import time
from contextlib import nullcontext

import onednn  # noqa: F401
import torch
import torch.distributed as dist
from peak import of_largest_rank
from transformers import AutoConfig, AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("way", choices=["fully_shard", "tp", "ep", "ringmaster", "zero3", "ulysses"])
parser.add_argument("model")
parser.add_argument("--length", type=int)
parser.add_argument("--steps", type=int)
parser.add_argument("--checkpoint", action="store_true")
parser.add_argument("--tiled", action="store_true")
parser.add_argument("--reshard", action="store_true")
parser.add_argument("--offload", action="store_true", help="for ulysses")
parser.add_argument("--random-init", action="store_true", help="for fully_shard")
parser.add_argument("--bfloat16", action="store_true", help="for fully_shard")
parser.add_argument("--liger", action="store_true", help="for fully_shard")
asked = parser.parse_args()
device = torch.device("cpu")
if torch.accelerator.is_available():
    device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(device.index)
dist.init_process_group(dist.get_default_backend_for_device(device))
rank, ranks = dist.get_rank(), dist.get_world_size()


def load(**options):
    options |= {"dtype": torch.float32, "attn_implementation": "sdpa"}
    if asked.random_init:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(asked.model, use_cache=False), **options
            )
    else:
        model = AutoModelForCausalLM.from_pretrained(asked.model, use_cache=False, **options)
    if asked.liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
    if asked.checkpoint:
        model.gradient_checkpointing_enable()
    return model.train()


def with_torch():
    region = nullcontext
    if asked.way in ("tp", "ep"):
        from transformers.distributed import DistributedConfig

        sizes = {"tp_size": ranks} if asked.way == "tp" else {"fsdp_size": ranks, "ep_size": ranks}
        model = load(distributed_config=DistributedConfig(**sizes))
    else:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        model, precision = load(), MixedPrecisionPolicy(torch.bfloat16 if asked.bfloat16 else None, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, reshard_after_forward=asked.reshard and module is not model, mp_policy=precision)
        if asked.way == "ringmaster":
            import ringmaster
            from ringmaster.adapters.raw import context_parallel_region as region

            split = ringmaster.RingmasterConfig(ranks, ringmaster.Backend.ULYSSES)
            heads = model.config.num_key_value_heads
            runtime = ringmaster.setup(split, num_kv_heads=heads, device_type=device.type, inner_attn="sdpa")
            model.set_attn_implementation(runtime.attn_implementation)
        if asked.random_init:
            for parameter in model.to_empty(device=device).parameters():
                parameter.detach().to_local().normal_(float(parameter.ndim == 1), 0.02)
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    # Fused kernels take the tensors of one mesh, or plain tensors, and not a mix.
    meshes = {p: getattr(p, "device_mesh", None) for p in model.parameters()}
    groups = [[p for p in meshes if meshes[p] == mesh] for mesh in dict.fromkeys(meshes.values())]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=1e-5, fused=True)

    def step(ids):
        with region({"input_ids": ids, "labels": ids}) as batch:
            model(**batch).loss.backward()
        for group in groups:
            torch.nn.utils.clip_grad_norm_(group, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step, model.config


def offloading(width):
    """DeepSpeed's own does nothing on a CPU. In its place, kept hidden states wait in NumPy's memory."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.detach().numpy().copy() if x.shape == (1, asked.length // ranks, width) else x,
        lambda x: x if torch.is_tensor(x) else torch.tensor(x),
    )


def with_deepspeed():
    import deepspeed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP, UlyssesSPAttentionHF
    from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaMLP

    deepspeed.init_distributed(dist.get_backend())
    splits = asked.way == "ulysses"
    mpu = (
        UlyssesSPAttentionHF.register_with_transformers(asked.model, "sdpa", ranks, 1, asked.length, False)
        if splits
        else None
    )
    if asked.tiled:
        plain = LlamaMLP.forward

        def tiled_loss(self, input_ids, position_ids, shift_labels):
            def loss(model, x, y):
                return torch.nn.functional.cross_entropy(model.lm_head(x).flatten(0, -2), y.flatten(), reduction="sum")

            hidden = self.model(input_ids=input_ids, position_ids=position_ids).last_hidden_state
            tiles = -(-hidden.shape[1] // 512)
            return (
                TiledFusedLogitsLoss.apply(loss, self, hidden, shift_labels, None, tiles, [self.lm_head.weight], "sum")
                / asked.length
            )

        LlamaMLP.forward = lambda self, x: TiledMLP.apply(
            plain, self, x, -(-x.shape[1] // 512), list(self.parameters())
        )
        LlamaForCausalLM.forward = tiled_loss
    model = load()
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}}
    config |= {"zero_allow_untested_optimizer": True} | ({"sequence_parallel_size": ranks} if splits else {})
    if asked.reshard:  # by default its buckets are far larger than a small model
        block = sum(p.numel() for p in model.model.layers[0].parameters())
        sizes = "reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_max_live_parameters"
        config["zero_optimization"] |= dict.fromkeys(sizes, block) | {"sub_group_size": 4 * block}
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)

    def step(ids):
        if splits:
            whole = {
                "input_ids": ids,
                "position_ids": torch.arange(asked.length, device=device)[None],
                "shift_labels": ids.roll(-1),
            }
            batch = {name: x.chunk(ranks, 1)[rank].contiguous() for name, x in whole.items()}
            with offloading(model.config.hidden_size) if asked.offload else nullcontext():
                loss = engine(**batch) if asked.tiled else engine(**batch, labels=batch["shift_labels"]).loss
        else:
            loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()

    return step, model.config


step, config = with_deepspeed() if asked.way in ("zero3", "ulysses") else with_torch()
sequences = ranks if asked.way in ("fully_shard", "ep", "zero3") else 1
generator, ends = torch.Generator().manual_seed(rank % sequences), [time.time()]
for _ in range(asked.steps):
    step(torch.randint(config.vocab_size, (1, asked.length), generator=generator).to(device))
    dist.barrier()
    ends.append(time.time())
peak = of_largest_rank(device)
if rank == 0:
    timed = ends[min(2, asked.steps - 1) :]
    speed = sequences * asked.length * (len(timed) - 1) / (timed[-1] - timed[0])
    print(json.dumps({"tokens_per_second": speed, "peak_memory_bytes": peak}), flush=True)
dist.destroy_process_group()
os._exit(0)  # gloo's threads can abort a Python that is shutting down
