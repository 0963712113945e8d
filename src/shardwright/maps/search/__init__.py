"""Automatic sharding, after Alpa (Zheng et al., 2022): trace, list strategies, solve an integer program."""
