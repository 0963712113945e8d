"""A simulated accelerator, `sim`: real values in host memory, under the rules of CUDA and NCCL.

It reaches a process as any vendor's device does, through torch's `torch.backends` entry point, and tells shardwright
of itself through `runtime.accelerators`. docs/accelerators.md lists its rules.
"""

NAME = "sim"
