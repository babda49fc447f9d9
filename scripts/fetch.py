"""Downloads a model's weights, configuration and tokenizer from Hugging Face, and prints the folder: fetch.py MODEL.

HF_ENDPOINT names another server. Python itself honours https_proxy, no_proxy, SSL_CERT_FILE and SSL_CERT_DIR.
"""

import fcntl
import hashlib
import http.client
import json
import os
import re
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

ENDPOINT = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
WANTED = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|vocab\.txt|merges\.txt|\d+_\w+/config\.json|"
    r"(config|generation_config|vocab|tokenizer|tokenizer_config|special_tokens_map|added_tokens|modules|"
    r"sentence_bert_config|config_sentence_transformers)\.json"
)
TIMEOUT = float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or 60)
ATTEMPTS = 3


class Failure(Exception):
    pass


def request(path: str, first_byte: int = 0) -> http.client.HTTPResponse:
    headers = {"User-Agent": "meshgrad"} | ({"Range": f"bytes={first_byte}-"} if first_byte else {})
    return urllib.request.urlopen(urllib.request.Request(f"{ENDPOINT}/{path}", headers=headers), timeout=TIMEOUT)


def listing(model: str) -> tuple[str, list[dict[str, Any]]]:
    """The model's newest revision, and those of its files that the programs read."""
    try:
        with request(f"api/models/{model}?blobs=true") as response:
            record = json.load(response)
        revision, files = record["sha"], [f for f in record["siblings"] if WANTED.fullmatch(f["rfilename"])]
    except urllib.error.HTTPError as error:
        if error.code in (401, 403, 404):
            raise Failure(f"{ENDPOINT} has no public model named {model} (HTTP {error.code})") from error
        raise Failure(f"{ENDPOINT} cannot list {model}: {error}") from error
    except (OSError, http.client.HTTPException) as error:
        raise Failure(f"cannot reach {ENDPOINT}: {getattr(error, 'reason', error)}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(f"{ENDPOINT} does not answer as Hugging Face does; check HF_ENDPOINT") from error
    if not any(f["rfilename"].endswith(".safetensors") for f in files):
        raise Failure(f"{model} has no model.safetensors, which is the only format of weights that meshgrad reads")
    return urllib.parse.quote(revision, safe=""), files


def receive(path: str, partial: Path, name: str) -> None:
    """Adds the rest of the file to `partial`. A terminal sees one line redrawn, and a log one line for each 50 MB."""
    done = partial.stat().st_size if partial.exists() else 0
    with request(path, done) as response:
        done = done if response.status == 206 else 0
        total = done + response.length if response.length is not None else None
        redraws, shown = sys.stderr.isatty(), done

        def show(end: str) -> None:
            of_total = f" of {total / 1e6:.1f}" if total is not None else ""
            print(f"{name}: {done / 1e6:.1f}{of_total} MB", end=end, file=sys.stderr, flush=True)

        with partial.open("ab" if done else "wb") as file:
            while block := response.read(1 << 18):
                done += file.write(block)
                if redraws or done - shown >= 50e6:
                    show("\r" if redraws else "\n")
                    shown = done
        show("\n")
    if total is not None and done != total:
        raise ConnectionError(f"the connection closed after {done} of {total} bytes")


def download(model: str, revision: str, entry: dict[str, Any], folder: Path) -> None:
    name = entry["rfilename"]
    (folder / name).parent.mkdir(exist_ok=True)
    partial = folder / f"{name}.partial"
    for attempt in range(1, ATTEMPTS + 1):
        try:
            receive(f"{model}/resolve/{revision}/{name}", partial, name)
            break
        except (OSError, http.client.HTTPException) as error:
            status = getattr(error, "code", None)
            if status in (401, 403, 404):
                raise Failure(f"{ENDPOINT} refuses {name} of {model} (HTTP {status}); is the model gated?") from error
            if status == 416:  # the partial file is no shorter than the whole
                partial.unlink()
            if attempt == ATTEMPTS:
                raise Failure(f"cannot download {name}: {error}; run the command again to continue") from error
            time.sleep(attempt / 2)
    if expected := (entry.get("lfs") or {}).get("sha256"):
        with partial.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != expected:
            partial.unlink()
            raise Failure(f"{name} arrived with the wrong checksum and was removed; run the command again")
    partial.replace(folder / name)


def fetch(model: str, cache: Path) -> Path:
    if not NAME.fullmatch(model):
        raise Failure(f"'{model}' is not a model's name, such as openai-community/gpt2")
    folder = cache / "models" / model.replace("/", "--")
    record = folder / ".files"  # written last, so a finished download needs no network
    if record.exists() and (names := record.read_text().split()) and all((folder / n).exists() for n in names):
        return folder
    revision, files = listing(model)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".revision").open("a+") as started:
        fcntl.flock(started, fcntl.LOCK_EX)
        started.seek(0)
        if started.read() != revision:  # what is there cannot be continued
            for entry in files:
                for suffix in ("", ".partial"):
                    (folder / (entry["rfilename"] + suffix)).unlink(missing_ok=True)
            started.truncate(0)
            print(revision, end="", file=started, flush=True)
        for entry in files:
            if not (folder / entry["rfilename"]).exists():
                download(model, revision, entry, folder)
        record.write_text("".join(entry["rfilename"] + "\n" for entry in files))
    return folder


def main(arguments: list[str]) -> int:
    if len(arguments) != 1 or arguments[0] in ("-h", "--help"):
        print("usage: ./run fetch MODEL, as in ./run fetch openai-community/gpt2", file=sys.stderr)
        return 2
    try:
        print(fetch(arguments[0], Path(os.environ["MESHGRAD_CACHE"]).absolute()))
    except (Failure, OSError) as error:
        print(f"fetch: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nfetch: interrupted; run the command again to continue", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
