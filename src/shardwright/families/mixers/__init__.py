"""Our versions of the functions, besides attention, in which a stock model's tokens meet."""
