"""The XPlane files that the profiler of JAX and TensorFlow 2 writes."""
