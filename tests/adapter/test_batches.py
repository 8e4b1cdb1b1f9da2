from tgi_adapter.batches import Batches, Entry


class Interrupting:
    """An engine, and a set of ids, that let another thread finish request 2 whenever they are called."""

    def __init__(self, kept):
        self.kept, self.batch, self.cancelled = kept, {}, []

    def __contains__(self, wire_id):
        self.batch.pop(2, None)
        return wire_id in self.kept

    def cancel(self, engine_id):
        self.batch.pop(2, None)
        self.cancelled.append(engine_id)


def filled(engine):
    batches = Batches(engine)
    engine.batch = batches.merge(7, [], [Entry(number, number, 10, True) for number in range(4)])
    return batches


def test_a_request_may_finish_while_its_batch_is_filtered():
    engine = Interrupting(kept={1})
    assert list(filled(engine).keep(7, engine)) == [1]
    assert engine.cancelled == [0, 3]


def test_a_request_may_finish_while_its_batch_is_cleared():
    batches = filled(engine := Interrupting(kept=()))
    batches.clear(None)
    assert (engine.cancelled, batches.count) == ([0, 1, 3], 0)
