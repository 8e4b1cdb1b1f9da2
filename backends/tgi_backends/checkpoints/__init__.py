"""From a model's files to verified tensors. Importing this package never imports torch."""
