"""Data parallelism and ZeRO (Rajbhandari et al., 2019), and the offloading of weights."""
