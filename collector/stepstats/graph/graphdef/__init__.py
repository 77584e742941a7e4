"""The passes for TensorFlow's graphs."""
