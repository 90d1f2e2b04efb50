"""Compiled pixel and file kernels. Arrays in, arrays out, and no GIL."""
