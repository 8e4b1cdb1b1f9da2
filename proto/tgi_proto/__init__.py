"""TGI's gRPC protocol between router and shard. `make proto` regenerates the stubs."""
