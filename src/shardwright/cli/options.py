"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from shardwright.errors import ShardwrightError


def named(out: str | None) -> str | None:
    """An empty path, as from a shell variable that is not set, would mean the current folder."""
    if out is not None and not out.strip():
        raise ShardwrightError("--out is empty; name a path")
    return out


Model = Annotated[
    str, Argument(metavar="MODEL", help="A hub id or a folder, of a model or an adapter.", show_default=False)
]
Layout = Annotated[
    str,
    Option(help="Axes and degrees, such as fsdp=2,ulysses=2. A bare name takes the ranks left; auto asks the planner."),
]
Ranks = Annotated[int | None, Option(help="By default the layout's product, else one per GPU, else one.")]
Length = Annotated[
    int | None,
    Option(help="Tokens in a sequence. By default 2048 or the model's limit, raised to hold the longest chat."),
]
Column = Annotated[str | None, Option(help="The column of the data to read.")]
DataWeights = Annotated[
    str | None, Option(help="The share of the sequences that each --data gets, such as 3,1. By default as their sizes.")
]
ChatTemplate = Annotated[
    str | None, Option(metavar="FILE_OR_MODEL", help="A Jinja file, or a model whose chat template to use.")
]
PerTurn = Annotated[
    bool, Option("--per-turn", help="Make a document for each answer wherever the template rewrites earlier turns.")
]
AddTokens = Annotated[list[str] | None, Option(help="New tokens, such as '<plan>,</plan>'. May be repeated.")]
AllTokens = Annotated[bool, Option("--all-tokens", help="Take prompts as labels, as well as answers.")]
Objective = Annotated[
    str, Option(help="sft trains on the labels; dpo and kto on preferences; distill on the --teacher's distribution.")
]
Seed = Annotated[int, Option(help="Decides all that is random.")]
Zero = Annotated[
    int | None,
    Option(help="3 (the default) gathers weights for each block, 2 keeps them for the backward, 0 replicates."),
]
GradCheckpoint = Annotated[
    bool, Option("--grad-checkpoint/--no-grad-checkpoint", help="Keep only each block's input, and recompute the rest.")
]
KeepAttention = Annotated[
    bool, Option("--keep-attention/--no-keep-attention", help="As --grad-checkpoint, and also keep attention's output.")
]
ActivationOffload = Annotated[
    str | None, Option(help="As --grad-checkpoint, and what is kept waits on the cpu or disk; or none.")
]
Compile = Annotated[bool, Option("--compile/--no-compile", help="Run each block through torch.compile.")]
Offload = Annotated[str | None, Option(help="Keep the weights off the device: cpu, disk or auto.")]
MaxMemory = Annotated[str | None, Option(help="The budget of --offload auto, such as 8GB or device=20GB,cpu=60GB.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what --out holds.")]
Lora = Annotated[int | None, Option(metavar="RANK", help="Train LoRA adapters of this rank.")]
LoraTargets = Annotated[
    str | None, Option(help="Such as q_proj,v_proj or all-linear,experts. By default all the blocks' linear layers.")
]
QLora = Annotated[
    bool,
    Option("--qlora", help="LoRA on a base that stays in 4 bits, or in its own quantized format. By default rank 16."),
]
Merge = Annotated[bool, Option("--merge/--no-merge", help="Save a whole model with the LoRA adapter merged in.")]
CpuOffload = Annotated[
    bool, Option("--cpu-offload/--no-cpu-offload", help="Keep weights, gradients and optimizer state in host memory.")
]
DType = Annotated[str | None, Option(help="The compute type: float32 or bfloat16.")]
Device = Annotated[str | None, Option(help="cpu, cuda, xpu or hpu. By default the accelerator, if there is one.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a hub model.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the code that comes with the model.")]
Timeout = Annotated[float, Option(help="Seconds that a rank waits for the others.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]

Hardware = Annotated[
    str | None, Option(help="A preset such as a100 or h100, or a file. By default this machine, measured.")
]
Memory = Annotated[str | None, Option(help="A rank's memory, such as 80GB. By default the hardware's.")]

MESH_HELP = "A shape such as 2x2, or ranks such as [[0,1],[2,3]]."
DATA_HELP = "A file, folder, pattern or hub data set (owner/name:split), or random. May be repeated."
Data = Annotated[list[str], Option(help=DATA_HELP, show_default=False)]
