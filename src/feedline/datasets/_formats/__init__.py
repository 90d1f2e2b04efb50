"""Between Arrow and the values that users give and get: Python objects, arrays, tensors, images and sounds."""
