"""`text-generation-server`: TGI's arguments become kvargs, and its gRPC calls become engine calls."""
