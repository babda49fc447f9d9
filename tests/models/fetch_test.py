"""Runs scripts/fetch.py against a server of its own."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "fetch.py"
WEIGHTS = bytes(range(256)) * 4000
FILES = {"config.json": b"{}", "model.safetensors": WEIGHTS, "1_Pooling/config.json": b"[]", "model.h5": b"unwanted"}


class Hub(BaseHTTPRequestHandler):
    """The model's name picks what goes wrong."""

    def do_GET(self) -> None:
        if "missing" in self.path:
            self.send_error(404)
            return
        first = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if self.path.startswith("/api/"):
            sums = {"model.safetensors": {"sha256": hashlib.sha256(WEIGHTS).hexdigest()}}
            body = json.dumps(
                {"sha": "abc", "siblings": [{"rfilename": n, "lfs": sums.get(n)} for n in FILES]}
            ).encode()
        else:
            body = FILES[self.path.split("/abc/")[1]][first:]
        self.send_response(206 if first else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if body == WEIGHTS and "corrupt" in self.path:
            body = body[::-1]
        self.wfile.write(body[:600_000] if "cut" in self.path else body)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class Fetch(unittest.TestCase):
    def setUp(self) -> None:
        self.server = self.enterContext(HTTPServer(("127.0.0.1", 0), Hub))
        threading.Thread(target=self.server.serve_forever, args=(0.01,)).start()
        self.addCleanup(self.server.shutdown)
        self.cache = self.enterContext(tempfile.TemporaryDirectory(" café"))

    def fetch(self, model: str) -> subprocess.CompletedProcess[str]:
        endpoint = f"http://127.0.0.1:{self.server.server_port}"
        environment = os.environ | {"HF_ENDPOINT": endpoint, "MESHGRAD_CACHE": self.cache, "no_proxy": "*"}
        command = [sys.executable, str(SCRIPT), model]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=False)

    def test_a_cut_download_continues_and_then_needs_no_server(self) -> None:
        first = self.fetch("some/cut")
        self.assertEqual(first.returncode, 0, first.stderr)
        folder = Path(first.stdout.splitlines()[-1])
        self.assertEqual((folder / "model.safetensors").read_bytes(), WEIGHTS)
        self.assertEqual((folder / "1_Pooling" / "config.json").read_bytes(), b"[]")
        self.assertFalse((folder / "model.h5").exists())
        self.server.shutdown()
        self.server.server_close()
        self.assertEqual(self.fetch("some/cut").stdout, first.stdout)
        self.assertIn("cannot reach", self.fetch("some/other").stderr)

    def test_failures_are_named_and_leave_no_weights(self) -> None:
        for model, words in (("a/missing", "no public model"), ("a/corrupt", "checksum"), ("../a", "not a model's")):
            result = self.fetch(model)
            self.assertEqual((result.returncode, result.stdout), (1, ""))
            self.assertIn(words, result.stderr)
        self.assertEqual(list(Path(self.cache).rglob("model.safetensors*")), [])


if __name__ == "__main__":
    unittest.main()
