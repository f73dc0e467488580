"""From a file to valid settings, or to one message that says what to fix."""

import os
from pathlib import Path

from msgspec.structs import replace

from sidecar.policy.document import Document
from sidecar.settings import checks, files, pins, shape, tree
from sidecar.settings.errors import Fault, SettingsError, Stamps
from sidecar.settings.model import Loaded, Settings
from sidecar.settings.pod import in_memory

__all__ = ["SettingsError", "load", "load_policy", "load_with_tree"]

MAX_FILE_BYTES = 4 * 2**20
_VARIABLE = "env:"


def load(path: Path, *, secrets: bool = True) -> Loaded:
    """Read and check a settings file, or `env:NAME`. With `secrets=False`, no secret or certificate is read."""
    return load_with_tree(path, secrets=secrets)[0]


def load_policy(path: Path) -> Settings:
    """For a command that answers from the file's policy, and would mislead where that is the collector's."""
    if (loaded := load(path, secrets=False)).follows_collector:
        fix = "Give `--config` the file that `sidecar apply` stores."
        raise SettingsError(path, None, f"this holds no policy, and takes the collector's. {fix}", loaded.stamps)
    return loaded.settings


def load_with_tree(path: Path, *, secrets: bool) -> tuple[Loaded, tree.Node]:
    """`load`, and the tree, which tells what was written down and on which line."""
    # Symlinks stay unresolved: the target of a ConfigMap's link is a folder that the next update deletes.
    file = path.absolute()
    stamps: Stamps = {}
    root = None
    try:
        root = tree.parse(_text(path, stamps))
        settings = shape.to_settings(root, file.parent)
        settings = replace(settings, state_dir=str(file.parent / settings.state_dir))
        if problem := next(checks.problems(settings), None):
            raise Fault(*problem)
        settings = pins.with_pins(settings, stamps)
        settings = files.with_jwks(settings, stamps)
        named = list(files.find_secrets(settings))
        has_policy = any(field in root.value for field in Document.__struct_fields__)
        if not secrets:
            return Loaded(settings, {}, stamps, has_policy), root
        if settings.pod and settings.pod.collector_ca:
            outbound = replace(settings.outbound, ca_file=in_memory(settings.pod.collector_ca))
            settings = replace(settings, outbound=outbound)
        files.check_certificates(settings, stamps)
        values = {secret: files.read_secret(secret, at, stamps) for at, secret in named}
        return Loaded(settings, values, stamps, has_policy), root
    except Fault as fault:
        line = fault.line or (root.line_of(fault.location) if root else None)
        raise SettingsError(path, line, str(fault), stamps) from None


def _text(path: Path, stamps: Stamps) -> str:
    if not str(path).startswith(_VARIABLE):
        return files.read_text(path.absolute(), MAX_FILE_BYTES, (), stamps)
    if (text := os.environ.get(str(path).removeprefix(_VARIABLE))) is None:
        raise Fault((), "the variable is not set. Put the settings in it, as JSON or YAML.")
    stamps[path.absolute()] = files.stamp(path.absolute())  # The first stamp says where relative paths start.
    return text
