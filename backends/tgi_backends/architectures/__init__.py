"""One file for each family: config keys in, a spec and tensor names out. `registry` lists them."""
