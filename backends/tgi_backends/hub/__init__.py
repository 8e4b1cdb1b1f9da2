"""Finding a model's files, and downloading them."""
