"""TGI's gRPC protocol between router and shard. `make proto` regenerates the stubs."""

PROBE_ID = 2**64 - 1  # of the health probe's batch, which a shard answers only when it has ended
