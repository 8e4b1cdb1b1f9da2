"""A launcher whose ranks stop at the step that a test names, and clients that wait meanwhile."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.launcher.running import Launcher, wait_for
from tests.router.helpers import metric


class Faulty(Launcher):
    def __init__(self, model, *flags, orders=(), environ=(), **options):
        self._orders = tempfile.TemporaryDirectory()
        self.orders = Path(self._orders.name)
        for name, text in dict(orders).items():
            (self.orders / name).write_text(text)
        sabotage = {"PYTHONPATH": str(Path(__file__).parent / "sabotage"), "SABOTAGE": str(self.orders)}
        super().__init__(model, "--dtype", "float32", *flags, environ=sabotage | dict(environ), **options)
        self.http = httpx.Client(base_url=self.url, timeout=240, trust_env=False)
        self._clients = ThreadPoolExecutor(32)

    def __exit__(self, *_):
        super().__exit__()
        self._clients.shutdown()
        self._orders.cleanup()

    def post(self, path, body):
        return self._clients.submit(self.http.post, path, json=body)

    def allow(self, process, steps, then="waits"):
        """`steps` counts from the first such order to that process."""
        (self.orders / "next").write_text(f"{steps} {then}")
        (self.orders / "next").replace(self.orders / str(process.pid))

    def wait_until_held(self, process, steps):
        wait_for((self.orders / f"{process.pid}.held-{steps}").exists, f"step {steps}")

    def start_together(self, process, requests, steps):
        """Returns the answers to come, once the requests have had `steps` steps and `process` waits."""

        def sent():
            return metric(self.http, "tgi_batch_next_size_sum")

        self.allow(process, 0)
        expected = sent() + len(requests)
        answers = [self.post(*request) for request in requests]
        wait_for(lambda: sent() >= expected, "the requests to reach the shard")
        self.allow(process, steps)
        self.wait_until_held(process, steps)
        return answers

    def successor(self, process):
        number = process.rank
        wait_for(lambda: (found := self.rank(number)) and found.pid != process.pid, f"a new rank {number}")
        return self.rank(number)

    def wait_until_idle(self):
        wait_for(lambda: metric(self.http, "tgi_kv_cache_used_tokens") == 0, "every slot to come back")


def generation(case, path="/generate", **parameters):
    return path, {"inputs": case["prompt"], "parameters": {"max_new_tokens": 20, "details": True, **parameters}}


def token_ids(response):
    assert response.is_success, response.text
    return [token["id"] for token in response.json()["details"]["tokens"]]
