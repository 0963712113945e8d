"""Samples a model's answers to prompts, with any tools, and scores them: for training on them, and for judging."""
