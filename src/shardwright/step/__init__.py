"""One step on a laid-out model: batches in, losses, scores and gradients out."""
