"""Conversations to text, and the spans of it that the model is trained to write."""
