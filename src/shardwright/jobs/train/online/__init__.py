"""Training on the model's own samples: GRPO, and on-policy distillation."""
