"""`shardwright generate`: answers from a prompt, or from a file of them."""
