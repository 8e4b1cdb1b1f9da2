"""Each family declares its config mapping and its tensors. `registry` lists them."""
