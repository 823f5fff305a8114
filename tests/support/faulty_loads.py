"""A proxy that gives a real engine the loading faults that real servers answer with 200."""

import contextlib
import json
import shutil
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from safetensors.torch import load_file, save_file


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # Past the default of 5, a connection waits a second to try again.


class FaultyLoads:
    """Speaks vLLM's dialect. Its attributes may change while it runs."""

    def __init__(self, engine_url):
        self.keeps = {}
        """Tensors that stay in place of those of the same names in each model."""
        self.drops = None
        """Each adapter loses the effect of the layers whose names contain this."""
        self.ignores = False
        """Loads change nothing: the model stays, and the last adapter comes back."""
        self._engine_url = engine_url
        self._last_adapter = None

    @contextlib.contextmanager
    def serving(self):
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, reply = proxy._answer(self.command, self.path, body)
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                with contextlib.suppress(OSError):  # The allocator has stopped waiting.
                    self.wfile.write(reply)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        with (
            tempfile.TemporaryDirectory() as self._scratch,
            httpx.Client(base_url=self._engine_url, timeout=300, trust_env=False) as self._http,
            _Server(("127.0.0.1", 0), Handler) as server,
        ):
            threading.Thread(target=server.serve_forever, daemon=True).start()
            self.url = f"http://127.0.0.1:{server.server_port}"
            try:
                yield self
            finally:
                server.shutdown()

    def _answer(self, method, path, body):
        if path == "/collective_rpc" and self.ignores:
            return 200, b"{}"
        if path == "/collective_rpc" and self.keeps:
            request = json.loads(body)
            folder = request["kwargs"]["weights_path"]
            request["kwargs"]["weights_path"] = self._copy(folder, "model", self.keeps.get)
            body = json.dumps(request)
        if path == "/v1/load_lora_adapter":
            request = json.loads(body)
            if not self.ignores:
                self._last_adapter = self._copy(request["lora_path"], "adapter", self._dropped)
            body = json.dumps(request | {"lora_path": self._last_adapter})
        headers = {"Content-Type": "application/json"}
        reply = self._http.request(method, path, content=body, headers=headers)
        return reply.status_code, reply.content

    def _dropped(self, name, tensor):
        return tensor * 0 if self.drops and self.drops in name else tensor

    def _copy(self, source, name, alter):
        target = Path(self._scratch, name)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
        for file in Path(source).glob("*.safetensors"):
            tensors = {key: alter(key, tensor) for key, tensor in load_file(file).items()}
            save_file(tensors, target / file.name, {"format": "pt"})
        return str(target)
