"""TorchScript, whose own interpreter would fix every size that it reads."""
