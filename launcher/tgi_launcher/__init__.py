"""`text-generation-launcher`: flags and environment, child processes, signals and logs."""
