"""Requests in, tokens out.

`engine` takes a request, `admission` checks it, and `loop` then repeats a step: `scheduler` picks tokens of several
sequences, the model runs once over them, `sampler` draws the next tokens, and `generation` turns those into text,
which waits in `mailbox`. `queues`, `pool` and `prefix_cache` decide which sequences hold the KV cache.

A slot holds one token's keys and values. Each running sequence has a row of the slot table, its "table row", which maps
its positions to slots. With overlap, a step is queued on the GPU before the host has read the tokens of the last one.
"""
