"""python -m tests.fused.compiling ARCH: compiles every kernel for that GPU, with none at hand, and prints JSON."""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardwright.runtime import accelerators
from tests.fused import variants


def main(arch):
    found, target = [], GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)

    def build(kernel, grid, *args, **constants):
        passes = [{"MEASURE": a, "DERIVE": b} for a, b in ((True, True), (True, False), (False, True))]
        for more in passes if "MEASURE" in constants else [{}]:
            compiled = kernel.warmup(*args, grid=grid, **constants | more)
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                file.write(compiled.asm["cubin"])
                file.flush()
                usage = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            numbers = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
            name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}"
            found.append(
                {"kernel": name, "case": f"{variants.title(case)} {dtype}", "ptx": compiled.asm["ptx"]} | numbers
            )

    accelerators.register("cpu", accelerators.Accelerator(triton=build))
    for case in variants.PUBLISHED:
        for dtype in (torch.bfloat16, torch.float32):
            case[0].disagreement(torch.device("cpu"), dtype, *case[1:])
    for one in found:
        one["atomic"] = bool(re.search(r"\b(atom|red)\.", one.pop("ptx")))
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]))
