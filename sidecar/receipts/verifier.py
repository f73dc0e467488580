"""Verifies a sidecar's own receipts. Its steps carry the numbers of "Verification" in docs/receipts.md."""

import hashlib
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from msgspec import Struct

from sidecar.receipts import state
from sidecar.receipts.chain import TRIM, Chain, first_seq, segments_in
from sidecar.receipts.checks import UNSEEN, CannotCheck, NotIntact, Place
from sidecar.receipts.reader import chain_folders, is_state_dir, unreadable


class OpenCall(Struct, frozen=True):
    call: str
    receipt: str


class Trimmed(Struct, frozen=True):
    """The receipts at the start of a chain that only the collector's log still holds."""

    receipts: int
    log_key: str


class ChainReport(Struct, frozen=True):
    """What an intact chain holds."""

    chain: str
    tenant: str
    public_key: str
    receipts: int
    types: dict[str, int]
    first_time: str
    last_time: str
    last_hash: str | None
    closed: bool
    open_calls: list[OpenCall]
    policies_checked: bool
    trimmed: Trimmed | None


def verify_chains(path: Path, key_file: Path | None = None, *, require_closed: bool = False) -> list[ChainReport]:
    """Verify each chain of a state folder, or a receipts folder, or one file. Raises NotIntact or CannotCheck."""
    try:
        key = _pinned_key(key_file) if key_file else None
        whole_state = is_state_dir(path)

        # Steps 1 to 6: every line. All the chains of a state folder have one key.
        chains: dict[str | None, Chain] = {}
        for source in chain_folders(path):
            expected = whole_state and state.expects_receipts(source.parent)
            chain = _read_folder(source, key) if path.is_dir() else _read_alone(source, key)
            if expected and not chain.seq:
                raise _missing(source.parent)
            if chain.seq and chains.setdefault(chain.id, chain) is not chain:
                raise NotIntact(5, f"the chain {chain.id} is repeated", "one copy", f"another in {source}")
            key = chain.key
        if not chains:
            if (path / state.PUBLIC_KEY).exists():
                raise _missing(path)
            raise CannotCheck(f"{path} holds no receipts. Give a state folder, a receipts file or an export.")

        # Step 7: the policies that decisions name.
        if whole_state:
            above = path.resolve().parent
            state_dir = above.parent if above.name == state.CHAINS and not (path / state.POLICIES).exists() else path
            for chain in chains.values():
                check_policies(chain.policies, state_dir)
    except OSError as error:
        raise unreadable(error, path) from None
    return [conclude(chain, policies_checked=whole_state, require_closed=require_closed) for chain in chains.values()]


def verify_path(path: Path, key_file: Path | None = None, *, require_closed: bool = False) -> ChainReport:
    """`verify_chains`, for a path with exactly one chain."""
    [report] = verify_chains(path, key_file, require_closed=require_closed)
    return report


def conclude(chain: Chain, *, policies_checked: bool, require_closed: bool) -> ChainReport:
    # Step 8: how the chain ends.
    if require_closed and not chain.closed:
        raise NotIntact(8, "the chain is not closed", f"`close` at {chain.id}:{chain.seq}", "nothing")
    assert chain.key and chain.id is not None and chain.tenant is not None
    return ChainReport(
        chain=chain.id,
        tenant=chain.tenant,
        public_key=chain.key.public_bytes_raw().hex(),
        receipts=chain.types.total(),
        types=dict(chain.types),
        first_time=chain.first_time,
        last_time=chain.last_time,
        last_hash=None if chain.prev == UNSEEN else chain.prev,
        closed=chain.closed,
        open_calls=[OpenCall(call, f"{chain.id}:{seq}") for call, seq in chain.open_calls.items()],
        policies_checked=policies_checked,
        trimmed=Trimmed(chain.trim.seq + 1, chain.trim.log_key) if chain.trim else None,
    )


def check_policies(policies: dict[str, Place], folder: Path) -> None:
    for digest, place in policies.items():
        path = state.policy_path(folder, digest)
        if not path.is_file():
            raise NotIntact(7, "the policy behind this decision is missing", path, "no such file", place)
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != digest:
            raise NotIntact(7, f"the policy in {path} was changed", f"SHA-256 {digest}", found, place)


def _missing(folder: Path) -> NotIntact:
    return NotIntact(3, f"the receipts of {folder} are missing", "at least one segment", "nothing")


def _pinned_key(key_file: Path) -> Ed25519PublicKey:
    if key := state.read_public_key(key_file):
        return key
    raise CannotCheck(f"{key_file} is not an Ed25519 public key in PEM. Use the sidecar's {state.PUBLIC_KEY}.")


def _read_folder(folder: Path, key: Ed25519PublicKey | None) -> Chain:
    chain, files = Chain(key), segments_in(folder) if folder.is_dir() else []
    if not files and (folder / TRIM).exists():
        raise _missing(folder)
    chain.read(files)
    return chain


def _read_alone(file: Path, key: Ed25519PublicKey | None) -> Chain:
    # A later segment proves nothing without those before it, and yet nothing is wrong with it.
    if first_seq(file) and file.is_file():
        raise CannotCheck(f"{file} continues a chain that begins in an earlier file. Verify their folder.")
    chain = Chain(key)
    chain.follow_files([file])
    return chain
