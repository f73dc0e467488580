"""`sidecar export`: take a tenant's log away, to verify or for other tools."""

import csv
import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TextIO

import click

from sidecar.cli.options import PATH, check_period, json_option, since_option, tenant_option, until_option
from sidecar.cli.output import Failed, echo, echo_json
from sidecar.cli.remote import Remote, connect
from sidecar.cli.sources import file_errors, progress
from sidecar.protocol.text import counted
from sidecar.receipts.calls import Joined, join
from sidecar.receipts.entries import parse_entry
from sidecar.receipts.export import ExportWriter, Manifest, parse_manifest
from sidecar.receipts.shipping import ChainInfo, Inclusion
from sidecar.receipts.tables import COLUMNS, csv_row, ocsf_event

_FILES = {"csv": "calls.csv", "ocsf": "calls.ocsf.jsonl"}


@click.command("export")
@click.option("--out", type=PATH, metavar="DIR", required=True, help="Where to.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["log", *_FILES]),
    default="log",
    show_default=True,
    help="Only `log` can be verified. The others have one record for each call.",
)
@since_option
@until_option
@tenant_option
@json_option
def command(
    out: Path, form: str, since: datetime | None, until: datetime | None, tenant: str | None, as_json: bool
) -> None:
    """Export a tenant's log, or what arrived at the collector in a period. Nothing is overwritten.

    \b
    Examples:
      sidecar export --tenant acme --out audit
      sidecar export --since 2026-01-01 --until 2026-02-01 --out january
      sidecar export --since 1d --format ocsf --out siem
    """
    check_period(since, until)
    with connect(tenant) as remote, file_errors():
        signed = remote.call("GET", "log/manifest", bytes, since=since, until=until)
        manifest = parse_manifest(signed)
        done = {"path": str(out), "format": form, "entries": (count := manifest.end - manifest.first)}
        with progress(remote.lines("log/entries", first=manifest.first, end=manifest.end), count) as lines:
            if form == "log":
                _write_log(remote, ExportWriter(out, signed), lines)
                said = f"Exported {count:,} of the log's {_size(manifest):,} entries to {out}. Verify them next."
            else:
                calls = _write_calls(remote, form, file := out / _FILES[form], join(lines))
                done |= {"path": str(file), "calls": calls}
                said = f"Exported {counted(calls, 'call')} to {file}."
    if as_json:
        echo_json(done)
    else:
        echo(said)


def _size(manifest: Manifest) -> int:
    return int(manifest.checkpoint.split("\n")[1])


def _write_log(remote: Remote, writer: ExportWriter, lines: Iterator[bytes]) -> None:
    end, size = writer.manifest.end, _size(writer.manifest)
    with writer:
        writer.add_lines(lines)
        chains = [remote.call("GET", f"chains/{chain}", ChainInfo) for chain in writer.missing_enrolments]
        prunes = [parse_entry(line).index for line in remote.lines("log/entries", type="prune", first=end, end=size)]
        for index in sorted(chain.enrolment_index for chain in chains) + prunes:
            entry = remote.call("GET", f"log/entries/{index}", Inclusion, size=size)
            writer.add_outside(entry.line.encode(), map(bytes.fromhex, entry.proof))
        for digest in writer.named_policies:
            writer.add_policy(remote.call("GET", f"policies/{digest}", bytes))


def _write_calls(remote: Remote, form: str, file: Path, calls: Iterator[Joined]) -> int:
    """The file appears only when it is whole, since a SIEM may be watching its folder."""
    if file.exists():
        raise Failed(f"{file} is already there. Export to a new folder.")
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.draft")
    try:
        with draft.open("w", encoding="utf-8", newline="") as stream:
            count = _write_csv(stream, calls) if form == "csv" else _write_ocsf(stream, calls, _hosts(remote))
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    return count


def _write_csv(stream: TextIO, calls: Iterator[Joined]) -> int:
    writer, count = csv.writer(stream), 0
    writer.writerow(COLUMNS)
    for found in calls:
        writer.writerow(csv_row(found))
        count += 1
    return count


def _write_ocsf(stream: TextIO, calls: Iterator[Joined], hosts: dict[str, str]) -> int:
    encode, count = json.JSONEncoder(separators=(",", ":")).encode, 0
    for found in calls:
        stream.write(encode(ocsf_event(found, hosts)) + "\n")
        count += 1
    return count


def _hosts(remote: Remote) -> dict[str, str]:
    hosts: dict[str, str] = {}
    after = None
    while page := remote.call("GET", "chains", list[ChainInfo], after=after, limit=1000):
        hosts |= {chain.chain: chain.workload.get("host", chain.token) for chain in page}
        after = page[-1].chain
    return hosts
