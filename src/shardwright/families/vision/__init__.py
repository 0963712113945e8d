"""Images and video: what transformers' models have in common for them, and how their features join the text."""
