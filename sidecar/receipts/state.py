"""The state folder: its layout, its locks, its keys, and files that appear whole or not at all.

A chain folder holds `receipts/`, `lock` and `public.pem`. The state folder is one, and so is each `chains/<number>`.
All share the state folder's signing key and policies.
"""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

RECEIPTS, POLICIES, SIGNING_KEY, PUBLIC_KEY = "receipts", "policies", "signing.pem", "public.pem"
CHAINS = "chains"
# Present while the state folder's `public.pem` stands for the chains in `chains` alone.
STDIO_ONLY = "stdio-only"


class StateError(Exception):
    """The state folder cannot be used. The message tells a person what to do."""


class StateLocked(StateError):
    """Another process is using the state folder."""


def damaged(state_dir: Path, problem: object) -> StateError:
    return StateError(
        f"The state folder {state_dir} is damaged: {problem}. Keep it as evidence and set it aside, for example by "
        f"renaming it to {state_dir.name}.damaged. The next start then begins a new chain with a new key."
    )


def policy_path(state_dir: Path, digest: str) -> Path:
    return state_dir / POLICIES / f"{digest}.json"


def expects_receipts(chain_dir: Path) -> bool:
    """Whether a receipt was ever synced in this chain folder, so that having none means having lost them."""
    return (chain_dir / PUBLIC_KEY).exists() and not (chain_dir / STDIO_ONLY).exists()


def claim(state_dir: Path, chain_dir: Path) -> BinaryIO:
    """Make the folders if need be, and lock the chain's until the returned file is closed or the process ends."""
    between = () if chain_dir == state_dir else (chain_dir.parent, chain_dir)
    for folder in (state_dir, state_dir / POLICIES, *between, chain_dir / RECEIPTS):
        if not folder.is_dir():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            sync_folder(folder.parent)
            if folder == state_dir:
                ignore_in_git(folder)
    lock = (chain_dir / "lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise StateLocked(
            f"Another process is using the state folder {state_dir}. Stop it, or give this one its own `state_dir`."
        ) from None
    return lock


def ignore_in_git(folder: Path) -> None:
    """By default a folder of keys sits beside a settings file, which people commit."""
    if not (path := folder / ".gitignore").exists():
        write_whole(path, b"*\n")


@contextmanager
def _keys_locked(state_dir: Path) -> Iterator[None]:
    """Processes that start together take turns with the keys. Each holds this for a write or two."""
    with (state_dir / "keys.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def signing_key(state_dir: Path) -> Ed25519PrivateKey:
    """The folder's one key, which is made only where nothing was signed yet."""
    path = state_dir / SIGNING_KEY
    with _keys_locked(state_dir):
        published = (state_dir / PUBLIC_KEY).exists()
        signed = any(any(state_dir.glob(f"{place}{RECEIPTS}/*.jsonl")) for place in ("", f"{CHAINS}/*/"))
        if not path.exists():
            if published or signed:
                raise damaged(state_dir, f"its chain cannot be continued without {SIGNING_KEY}, which is missing")
            # A crash here leaves no key or a whole one, and nothing that it signed.
            pem = Ed25519PrivateKey.generate().private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            write_whole(path, pem)
    if published and not signed:
        raise damaged(state_dir, "its receipts are missing")
    if not (key := read_private_key(path)):
        raise damaged(state_dir, f"{SIGNING_KEY} is not an Ed25519 private key")
    if published and read_public_key(state_dir / PUBLIC_KEY) != key.public_key():
        raise damaged(state_dir, f"{PUBLIC_KEY} does not match {SIGNING_KEY}")
    return key


def publish(state_dir: Path, chain_dir: Path, key: Ed25519PublicKey) -> None:
    """Record that this chain has a synced receipt. A crash at any step leaves the rest to the next start."""
    with _keys_locked(state_dir):
        if not (chain_dir / PUBLIC_KEY).exists():
            write_whole(chain_dir / PUBLIC_KEY, public_pem(key), 0o644)
        if not (state_dir / PUBLIC_KEY).exists():
            write_whole(state_dir / STDIO_ONLY, b"")
            write_whole(state_dir / PUBLIC_KEY, public_pem(key), 0o644)
        if (chain_dir / STDIO_ONLY).exists():
            (chain_dir / STDIO_ONLY).unlink()
            sync_folder(chain_dir)


def public_pem(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def read_public_key(path: Path) -> Ed25519PublicKey | None:
    """The key in a PEM file, or None if it holds anything else."""
    try:
        key = serialization.load_pem_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, Ed25519PublicKey) else None


def read_private_key(path: Path) -> Ed25519PrivateKey | None:
    """The key in a PEM file with no password, or None if it holds anything else."""
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, Ed25519PrivateKey) else None


def write_whole(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Store a file durably. A crash leaves the old content or the new, and at worst a draft that is never read."""
    draft = path.with_suffix(f".{secrets.token_hex(8)}.draft")  # Another process may be storing the same file.
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        write_at(descriptor, data, 0)
        os.fsync(descriptor)
        draft.replace(path)
    finally:
        os.close(descriptor)
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    # A disk that is nearly full takes part of a write, and reports the error on the next.
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
