"""The places that tensors come from. Each gives a mapping from names to `StoredTensor`."""
