"""The pinned ring, against a GPU that reads as late as it may."""

from types import SimpleNamespace

import numpy as np
import torch

from tgi_backends.models import transfer


def test_staging_is_not_overwritten_before_the_gpu_has_read_it(monkeypatch):
    queue, arrived = [], []

    class Event:
        copies_before = 0

        def record(self):
            self.copies_before = len(queue)

        def synchronize(self):
            arrived.extend(source.tolist() for source in queue[len(arrived) : self.copies_before])

    class Target:
        def __getitem__(self, place):
            return self

        def copy_(self, source, non_blocking):
            queue.append(source)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(transfer, "_SEGMENT_WORDS", 16)
    monkeypatch.setattr(transfer, "pinned", lambda words: 2 * (np.zeros(words, np.int32),))
    uploads, sent = transfer.Uploads(SimpleNamespace(type="cuda")), []
    for length in np.random.default_rng(0).integers(1, 40, 200):
        sent += (values := list(range(len(sent), len(sent) + length)))
        uploads.copy(values, Target())
    assert 0 < len(arrived) < len(queue)  # the host ran ahead
    arrived.extend(source.tolist() for source in queue[len(arrived) :])
    assert [word for words in arrived for word in words] == sent
