"""Record what a TGI router says to a shard: python -m tests.routers.record ROUTER tests/adapter/recordings/TAG.jsonl

Each line is one call, with its bytes as the router sent them and the requests that finished in the answer.
"""

import base64
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx

from tests.launcher.running import LLAMA, Launcher, Running
from tests.support.fixtures import cases
from tgi_backends.options.schema import Options
from tgi_backends.text.export import export_tokenizer
from tgi_launcher.tgi_router import TgiRouter, tgi_router_environment
from tgi_proto.v1 import generate_pb2 as v1
from tgi_proto.v3 import generate_pb2 as v3


class Recorder(grpc.GenericRpcHandler):
    def __init__(self, own_url, shard_url):
        self.calls = []
        self._own_url = own_url
        self._shard = grpc.insecure_channel(shard_url)
        self._lock = threading.Lock()

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(lambda request, _: self._forward(details.method, request))

    def _forward(self, method, request):
        with self._lock:
            answer = self._shard.unary_unary(method)(request)
            call = {"method": method, "request": base64.b64encode(request).decode(), "finished": []}
            if method.endswith(("Prefill", "Decode")):
                generations = (v1 if ".v1." in method else v3).DecodeResponse.FromString(answer).generations
                call["finished"] = [each.request_id for each in generations if each.HasField("generated_text")]
            if call not in self.calls[-1:]:
                self.calls.append(call)
        if method.endswith("ServiceDiscovery"):
            return v3.ServiceDiscoveryResponse(urls=[self._own_url]).SerializeToString()
        return answer


def converse(launcher):
    """Two clients stream. One leaves, the fixture's prompts join the other, and then that leaves too."""
    body = {"inputs": "The ferry " * 50, "parameters": {"max_new_tokens": 1500, "repetition_penalty": 0.5}}
    plain = [case for case in cases(LLAMA) if "messages" not in case]
    with httpx.stream("POST", f"{launcher.url}/generate_stream", json=body, timeout=120) as staying:
        next(lines := staying.iter_lines())
        with httpx.stream("POST", f"{launcher.url}/generate_stream", json=body, timeout=120) as leaving:
            next(leaving.iter_lines())
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(launcher.assert_answers, plain))
        next(lines)
    launcher.assert_answers(plain[0])


def main(program, output):
    with Launcher(LLAMA, "--dtype", "float32", "--router", "none", "--shard-uds-path", "tmp/s") as shards:
        shards.wait_for_log("Ready at")
        proxy = shards.tmp / "proxy"
        recorder = Recorder(f"unix://{proxy}", f"unix://{shards.tmp}/s-0")
        server = grpc.server(ThreadPoolExecutor(4), [recorder])
        server.add_insecure_port(f"unix://{proxy}")
        server.start()
        flags = Options(
            router=program, hostname="127.0.0.1", port=shards.port, max_input_tokens=512, max_batch_prefill_tokens=64
        )
        export_tokenizer(LLAMA, tokenizer := shards.tmp / "tokenizer")
        command = TgiRouter.inspect(flags, {}).command(flags, proxy, str(tokenizer), 8192, 2048)
        with Running(command, tgi_router_environment(flags, {})) as router:
            shards.wait_until_healthy()
            converse(shards)
            assert router.errors() == []
        server.stop(None)
    Path(output).write_text("".join(json.dumps(call) + "\n" for call in recorder.calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
