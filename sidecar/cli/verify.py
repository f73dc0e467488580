"""`sidecar verify`: check receipts offline."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import msgspec

from sidecar.cli.options import PATH
from sidecar.protocol.text import counted
from sidecar.receipts.checks import CannotCheck, NotIntact, excerpt
from sidecar.receipts.export import ENTRIES, is_export
from sidecar.receipts.log_verifier import LogReport, Progress, ProofReport, verify_export, verify_proof_file
from sidecar.receipts.reader import unreadable
from sidecar.receipts.verifier import ChainReport, verify_chains

_EXIT_CODES = {"intact": 0, "not_intact": 1, "not_checked": 2}
_SHOWN = 10


@click.command("verify")
@click.argument("path", type=PATH)
@click.option("--key", type=PATH, help="The key to trust: a sidecar's public.pem, or a log's key.")
@click.option("--checkpoint", type=PATH, help="For an export: an earlier checkpoint, which the log must extend.")
@click.option("--receipt", type=PATH, help="For a proof: the receipt, if not the one that the proof carries.")
@click.option("--require-closed", is_flag=True, help="Fail a chain that does not end with a clean stop.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(
    path: Path, key: Path | None, checkpoint: Path | None, receipt: Path | None, require_closed: bool, as_json: bool
) -> None:
    """Verify receipts offline.

    PATH is a state folder, its receipts folder, one receipts file, an export or a .tlog-proof file. Exits with 0 if
    the record is intact, 1 if it is not, and 2 if it could not be checked.

    \b
    Examples:
      sidecar verify .sidecar --key public.pem
      sidecar verify audit/ --key log.key --checkpoint last-month/checkpoint
      sidecar verify call.tlog-proof --key log.key
    """
    result: dict[str, Any]
    try:
        found, lines = _verify(path, key, checkpoint, receipt, require_closed)
        result = {"status": "intact", **found}
    except NotIntact as error:
        failure = _failure(error)
        result = {"status": "not_intact", "failure": failure}
        lines = [f"NOT INTACT: {error.problem}."]
        lines += [f"  {name:9} {value}" for name, value in failure.items() if name != "problem" and value is not None]
    except CannotCheck as error:
        result, lines = {"status": "not_checked", "error": str(error)}, [f"Could not check: {error}"]
    except KeyboardInterrupt:
        # Left to click, this would exit with 1, which says that the record is not intact.
        result, lines = {"status": "not_checked", "error": "Interrupted."}, ["Could not check: interrupted."]

    code = _EXIT_CODES[result["status"]]
    if as_json:
        # The standard encoder escapes everything outside ASCII, which keeps this form safe on a terminal too.
        click.echo(json.dumps(msgspec.to_builtins(result | {"key_pinned": key is not None}), indent=2))
    else:
        for line in lines:
            click.echo(excerpt(line), err=code == 2)
    sys.exit(code)


def _verify(
    path: Path, key: Path | None, checkpoint: Path | None, receipt: Path | None, require_closed: bool
) -> tuple[dict[str, Any], list[str]]:
    """The result for --json, and the same for a person."""
    try:
        path.stat()
        exported, is_proof = is_export(path), receipt is not None or path.suffix == ".tlog-proof"
    except OSError as error:
        raise unreadable(error, path) from None
    if checkpoint and not exported:
        raise CannotCheck(f"--checkpoint applies to the folder of an export, and {path} is not one.")
    if path.is_file() and is_export(path.parent) and path.name == ENTRIES:
        raise CannotCheck(f"{path} is part of an export. Verify its folder.")
    if is_proof:
        if require_closed or path.is_dir():
            raise CannotCheck("A proof is one .tlog-proof file, for one receipt. It cannot show how a chain ends.")
        proof = verify_proof_file(path, key, receipt)
        return {"proof": proof}, list(_describe_proof(proof))
    found: dict[str, Any] = {}
    if exported:
        with _progress_bar() as progress:
            found["log"], chains = verify_export(
                path, key, checkpoint, require_closed=require_closed, progress=progress
            )
        lines = list(_describe_log(found["log"], chains))
    else:
        chains = verify_chains(path, key, require_closed=require_closed)
        lines = list(_describe_chains(chains))
    if not key:
        lines += ["The key was not pinned: it came with the record, so anyone could have made it. Pin it with --key."]
    return found | {"chains": chains}, lines


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Verifying", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _failure(error: NotIntact) -> dict[str, Any]:
    place = msgspec.structs.asdict(error.place) if error.place else dict.fromkeys(("file", "line", "receipt", "entry"))
    values = {"expected": str(error.expected), "found": str(error.found)}
    return {"problem": error.problem, **place, **values, "step": error.step}


def _describe_chains(chains: list[ChainReport]) -> Iterator[str]:
    only = chains[0] if len(chains) == 1 else None
    times = sorted(time for chain in chains for time in (chain.first_time, chain.last_time) if time)
    yield _headline(chains)
    yield f"  chain     {only.chain}" if only else f"  chains    {len(chains):,}"
    yield f"  tenant    {', '.join(sorted({chain.tenant for chain in chains}))}"
    if times:
        yield f"  time      {times[0]} to {times[-1]}"
    yield f"  key       {chains[0].public_key}"
    if only:
        yield f"  last hash {only.last_hash}"
    for chain in chains:
        if trimmed := chain.trimmed:
            yield f"Not checked: the first {trimmed.receipts:,} receipts of {chain.chain}, which its sidecar trimmed."
            yield f"  They are in the log {trimmed.log_key}"
    if not chains[0].policies_checked:
        yield "Policies were not checked. To check them, give the state folder."
    yield from _loose_ends(chains, "the sidecar is running or crashed, or the tail was cut")


def _describe_log(log: LogReport, chains: list[ChainReport]) -> Iterator[str]:
    whole = log.end - log.first == log.size
    yield _headline(chains)
    yield f"  log       {log.origin}"
    if whole:
        yield f"  entries   all {log.size:,}"
    else:
        yield f"  entries   {log.end - log.first:,} of {log.size:,}, from index {log.first}"
    yield f"  chains    {len(chains):,}"
    if log.types:
        yield f"  collector {_counts(log.types)}"
    if log.first_time:
        yield f"  time      {log.first_time} to {log.last_time}"
    yield f"  key       {log.key}"
    yield f"  root      {log.root}"
    if log.extends is not None:
        yield f"The log extends the given checkpoint: its first {log.extends:,} entries were not rewritten."
    else:
        yield "No earlier checkpoint was given. Keep this export's, and pass it with --checkpoint next time."
    if not whole:
        yield "This is a range. The entries before and after it were not checked."
    if log.pruned:
        yield f"Pruned entries, each covered by a prune entry in the log: {log.pruned:,}"
    yield from _listed(
        "Forks, where a sidecar's key signed a second receipt with the same id",
        [f"{fork.receipt}, recorded in entry {fork.entry}" for fork in log.forks],
    )
    yield from _listed("Policies that decisions name, and that their sidecars never sent", log.missing_policies)
    later = "" if log.end == log.size else ", or it closed after this range"
    yield from _loose_ends(chains, f"the sidecar is running or crashed, or has receipts still to ship{later}")


def _describe_proof(proof: ProofReport) -> Iterator[str]:
    payload = proof.payload
    yield f"Intact: the log holds this {'entry' if 'log' in payload else 'receipt'}."
    yield f"  log       {proof.origin}"
    yield f"  entry     {proof.index}, of {proof.size:,}"
    yield f"  key       {proof.key}"
    if "log" not in payload:
        yield f"  receipt   {payload.get('chain')}:{payload.get('seq')}"
    for name in ("type", "time", "by", "agent", "provider", "model", "decision", "reason"):
        if payload.get(name) is not None:
            yield f"  {name:9} {payload[name]}"


def _headline(chains: list[ChainReport]) -> str:
    types: Counter[str] = Counter()
    for chain in chains:
        types.update(chain.types)
    return f"Intact: {counted(types.total(), 'receipt')}" + (f" ({_counts(types)})." if types else ".")


def _counts(types: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in types.items())


def _loose_ends(chains: list[ChainReport], why_unclosed: str) -> Iterator[str]:
    unclosed = [
        f"{chain.chain}, last seen {chain.last_time}" if chain.last_time else chain.chain
        for chain in chains
        if not chain.closed
    ]
    yield from _listed(f"Chains that are unclosed, because {why_unclosed}", unclosed)
    calls = [f"{call.call}, decided in {call.receipt}" for chain in chains for call in chain.open_calls]
    yield from _listed("Open calls, allowed but with no final outcome", calls)


def _listed(title: str, items: list[str]) -> Iterator[str]:
    if items:
        yield f"{title}: {len(items):,}"
        yield from (f"  {item}" for item in items[:_SHOWN])
    if len(items) > _SHOWN:
        yield "  ... (--json lists them all)"
