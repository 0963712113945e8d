"""The jobs that the commands and `sw.train`, `sw.check` and `sw.quantize` run. Only the self-test imports another."""
