"""Stands in for vLLM's server where a test needs only its label, its key and its process id."""

import argparse
import importlib
import os

import uvicorn

label = b"default"


async def app(scope, receive, send):
    global label
    if scope["path"] == "/update_weight_version":
        label = scope["query_string"]
    body = b'{"weight_version": "%s", "pid": %d}' % (label, os.getpid())
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body})


def install(folder):
    """Makes `folder` a PYTHONPATH on which this file has the name of vLLM's server."""
    package = folder / "vllm/entrypoints/openai"
    package.mkdir(parents=True)
    (package / "api_server.py").symlink_to(__file__)
    return str(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--middleware")
    args, _ = parser.parse_known_args()
    module, _, name = args.middleware.rpartition(".")
    guard = getattr(importlib.import_module(module), name)
    uvicorn.run(guard(app), port=args.port, lifespan="off", access_log=False, interface="asgi3")
