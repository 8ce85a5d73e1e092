"""Gets ATen graphs out of PyTorch and into the compiler."""
