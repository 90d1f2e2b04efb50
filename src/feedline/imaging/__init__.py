"""Image transforms, the steps that they are read into, and the fusion of those onto the kernels."""
