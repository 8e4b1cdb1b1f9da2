"""`text-generation-benchmark`: times a running shard, with no router in between."""
