"""Ed25519 by AWS-LC, which signs twice as fast as libsodium and three times as fast as OpenSSL.

Signatures are a call's largest cost. qh3 ships AWS-LC in a module that is not public, so only this one names it, and
qh3's minor version is fixed. Ed25519 is deterministic: the tests hold these signatures equal to OpenSSL's, and
libsodium verifies them.
"""

from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def fast_signer(key: Ed25519PrivateKey) -> Callable[[bytes], bytes]:
    pkcs8 = key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
    sign: Callable[[bytes], bytes] = _aws_lc().Ed25519PrivateKey(pkcs8).sign
    return sign


@cache
def _aws_lc() -> ModuleType:
    """The extension alone. An import would bring qh3's QUIC stack too, at 2 MB and 20 ms."""
    package = find_spec("qh3")
    spec = package and PathFinder.find_spec("qh3._hazmat", package.submodule_search_locations)
    assert spec and spec.loader, "qh3 is not installed"
    spec.loader.exec_module(module := module_from_spec(spec))
    return module
