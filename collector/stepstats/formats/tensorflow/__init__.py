"""TensorFlow's and TensorBoard's file formats."""
