from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tgi_backends.engine.mailbox import MOST_UNREAD, Mailbox
from tgi_backends.engine.requests import Finish, Output, Token

FOR_EVER = 120


def post(mailbox, request_id, token_id, finish=None):
    mailbox.post({request_id: Output([Token(token_id, 0.0, "", False)], finish=finish)})


def token_ids(taken):
    return {request_id: [token.id for token in output.tokens] for request_id, output in taken.items()}


@pytest.fixture
def mailbox():
    """Request 1 has begun, and its first token has been read. Request 2 has not."""
    mailbox = Mailbox()
    mailbox.open(1)
    mailbox.open(2)
    post(mailbox, 1, 10)
    assert token_ids(mailbox.take([1], 0, None)) == {1: [10]}
    return mailbox


@pytest.mark.parametrize(
    ("last", "expected"),
    [((1, 13, Finish("length", "", 4)), {1: [11, 12, 13]}), ((2, 20), {1: [11, 12], 2: [20]})],
    ids=["a finish", "a first token"],
)
def test_tokens_gather_until_a_request_begins_or_finishes(mailbox, last, expected):
    with ThreadPoolExecutor() as pool:
        post(mailbox, 1, 11)
        taken = pool.submit(mailbox.take, [1, 2], FOR_EVER, None, FOR_EVER)
        post(mailbox, 1, 12)
        assert not wait([taken], timeout=0.05).done
        post(mailbox, *last)
        assert token_ids(taken.result(FOR_EVER / 2)) == expected


def test_any_token_ends_the_wait_once_the_time_for_gathering_is_over(mailbox):
    with ThreadPoolExecutor() as pool:
        taken = pool.submit(mailbox.take, [1, 2], FOR_EVER, None, 1e-9)
        assert not wait([taken], timeout=0.05).done
        post(mailbox, 1, 11)
        assert token_ids(taken.result(FOR_EVER / 2)) == {1: [11]}


def test_an_arrival_ends_the_gathering(mailbox):
    with ThreadPoolExecutor() as pool:
        post(mailbox, 1, 11)
        taken = pool.submit(mailbox.take, [1], FOR_EVER, None, FOR_EVER)
        assert not wait([taken], timeout=0.05).done
        for newcomer in range(3, 200):  # the reader may not have begun to wait yet
            mailbox.open(newcomer)
            if wait([taken], timeout=0.1).done:
                break
        assert token_ids(taken.result(0)) == {1: [11]}


def test_gathering_ends_before_the_engine_has_to_pause(mailbox):
    with ThreadPoolExecutor() as pool:
        taken = pool.submit(mailbox.take, [1], FOR_EVER, None, FOR_EVER)
        for token_id in range(MOST_UNREAD - 1):
            post(mailbox, 1, token_id)
        assert token_ids(taken.result(FOR_EVER / 2))[1][:3] == [0, 1, 2]


def test_gathering_ends_by_itself(mailbox):
    post(mailbox, 1, 11)
    assert token_ids(mailbox.take([1, 2], FOR_EVER, None, 0.001)) == {1: [11]}


def test_an_id_that_is_used_again_begins_again(mailbox):
    mailbox.close(1)
    assert mailbox.open(1)
    post(mailbox, 1, 30)
    with ThreadPoolExecutor() as pool:
        assert token_ids(pool.submit(mailbox.take, [1], FOR_EVER, None, FOR_EVER).result(FOR_EVER / 2)) == {1: [30]}
