"""Data-parallel GPTQ. A weight is (R, N): R outputs and N inputs, as in `nn.Linear`."""

CALL = "sw.quantize"  # what ranks say they are in, if they wait for each other in vain
