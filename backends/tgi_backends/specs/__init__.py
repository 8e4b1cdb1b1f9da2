"""A model as data: what each layer computes and caches, and which weights it has."""
