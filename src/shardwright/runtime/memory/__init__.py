"""How much memory is in use, and tensors that are kept off the device."""
