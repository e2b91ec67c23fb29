"""llama.cpp serving a very small model on loopback. What it needs is fetched once, and cached."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from tools.real_model.convert import FILES, convert

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 4096
START_SECONDS = 60
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hailwire-test-model"


@contextmanager
def serving(port: int) -> Iterator[str]:
    """Gives the endpoint."""
    CACHE.mkdir(parents=True, exist_ok=True)
    command = [_program(), "--model", str(_weights()), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--jinja", "--chat-template-file", str(Path(__file__).with_name("chat.jinja"))]
    command += ["--ctx-size", str(CONTEXT_TOKENS), "--parallel", "1", "--temp", "0"]
    command += ["--n-predict", "40"]  # So small a model may never stop.
    command += ["--threads", "1"]  # Threads spin for each other on a busy machine.
    url, log = f"http://127.0.0.1:{port}", CACHE / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start; see {log}")
                time.sleep(0.1)
            yield f"{url}/v1"
        finally:
            server.kill()


def _is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def _program() -> str:
    prefix = CACHE / "llama.cpp"
    if found := shutil.which("llama-server") or shutil.which(prefix / "bin/llama-server"):
        return str(found)
    if not shutil.which("micromamba"):
        raise RuntimeError("put llama.cpp's llama-server on PATH, or micromamba to install it")
    install = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
    subprocess.run([*install, "--channel", "conda-forge", "llama.cpp=*=cpu*"], check=True)
    return str(prefix / "bin/llama-server")


def _weights() -> Path:
    path = CACHE / f"{Path(MODEL_ID).name}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        convert(Path(snapshot_download(MODEL_ID, allow_patterns=FILES)), partial)
        partial.replace(path)
    return path
