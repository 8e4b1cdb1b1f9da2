"""The variables that name the Hub and hold its token, seen from a stand-in on loopback that refuses everyone."""

import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.surface.commands import SERVER, script


class Refusal(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.credentials.append(self.headers["Authorization"])
        self.send_error(401)

    do_HEAD = do_GET


def facts(tree):
    with HTTPServer(("127.0.0.1", 0), Refusal) as hub, tempfile.TemporaryDirectory() as home:
        hub.credentials = []
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        environ = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": home}
        del environ["HF_HUB_OFFLINE"]
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"):
            command = [sys.executable, script(SERVER), "download-weights", "org/model"]
            subprocess.run(command, env=environ | {name: f"from_{name}"}, capture_output=True, timeout=120)
            if f"Bearer from_{name}" in hub.credentials:
                yield f"{SERVER} download-weights sends {name} to HF_ENDPOINT"
        hub.shutdown()
