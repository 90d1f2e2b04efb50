"""Image transforms as plans, and their fusion onto the kernels."""
