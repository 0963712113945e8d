"""Data-parallel GPTQ. A weight is (R, N): R outputs and N inputs, as in `nn.Linear`."""
