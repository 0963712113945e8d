"""What a stock model is made of, and all that touches transformers' internals."""
