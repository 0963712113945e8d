"""A run's records, and the page that shows them. Nothing here imports torch."""
