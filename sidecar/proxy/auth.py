"""Who is calling, and how an OAuth client learns where to log in (RFC 9728 and RFC 6750)."""

import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from sidecar.identity.claims import Identity, TokenRefused
from sidecar.identity.keys import Keyring
from sidecar.identity.provider import Fetch
from sidecar.policy.checks import mapped_scopes
from sidecar.policy.document import ToolScopes
from sidecar.policy.facts import ANONYMOUS, Caller
from sidecar.policy.patterns import passes
from sidecar.policy.reasons import Reason
from sidecar.proxy.errors import Refusal, StartError
from sidecar.proxy.messages import Request, raw, text
from sidecar.proxy.routes import MODELS_PREFIX, PREFIX, PROVIDER_KEY_HEADERS, Route, Router
from sidecar.settings.model import Loaded, implied_server

if TYPE_CHECKING:
    from sidecar.identity.tokens import Verifier

METADATA_PATH = "/.well-known/oauth-protected-resource"


class Auth:
    def __init__(self, loaded: Loaded, router: Router, fetch: Fetch, before: "Auth | None") -> None:
        self._settings = settings = loaded.settings
        self._router, self._keyring = router, Keyring(settings.keys)
        self.own_url: str = before.own_url if before else f"http{'s' if settings.tls else ''}://{settings.listen}"
        """Stands in for `public_url`. It is never taken from a request."""
        self._audiences: dict[str | None, frozenset[str]] = {}
        self.verifier: Verifier | None = None
        introspection = settings.oidc and settings.oidc.introspection
        secret = loaded.secrets.get(introspection.client_secret) if introspection else None
        self._source: object = settings.oidc, secret, settings.outbound
        if before is not None and before._source == self._source:
            self.verifier = before.verifier  # With its keys, so that a reload rides out a provider's outage.
        elif settings.oidc is not None:
            from sidecar.identity import tokens  # It loads PyJWT.

            try:
                self.verifier = tokens.Verifier(settings.oidc, fetch, settings.oidc.jwks, secret)
            except ValueError as error:
                raise StartError(f"The keys under `oidc` cannot be used: {error}") from None

    async def identify(self, request: Request, server: str | None) -> Caller | Identity:
        """The holder of a key, or of a token for the server (with None, for any server). Raises Refusal."""
        credential, now = _bearer(request), time.time()
        if server in self._router.providers:
            # A client may fill several headers. If any holds a credential of ours, none may pass as the provider's.
            given = [credential, *(text(request.fields.get(name, b"")) for name in PROVIDER_KEY_HEADERS)]
            credential = max(given, key=lambda one: (self._is_ours(one), bool(one)))
        if credential:
            if self.verifier and (identity := self.verifier.cached(credential, self.audiences(server), now)):
                return identity
            if isinstance(found := self._keyring.identify(credential, now), Reason):
                raise Refusal(found)
            if found is not None:
                return found
            if self.verifier and self.verifier.is_ours(credential, self._settings.anonymous):
                return await self._verify(self.verifier, credential, server, now)
        if self._settings.anonymous:
            return ANONYMOUS
        raise Refusal(Reason.KEY_INVALID if credential else Reason.UNAUTHENTICATED)

    def is_ours(self, request: Request) -> bool:
        """Whether the credential is meant for the sidecar, working or not."""
        return self._is_ours(_bearer(request))

    def _is_ours(self, credential: str) -> bool:
        return self._keyring.identify(credential, 0) is not None or bool(
            self.verifier and self.verifier.is_ours(credential, self._settings.anonymous)
        )

    def audiences(self, server: str | None) -> frozenset[str]:
        if (found := self._audiences.get(server)) is None:
            if server is None:
                found = frozenset().union(*map(self.audiences, self._router.backends))
            else:
                router, oidc = self._router, self._settings.oidc
                backend = router.providers.get(server) or router.backends[server]
                paths = [
                    (MODELS_PREFIX if server in router.providers else PREFIX) + server,
                    *([backend.path] if server == self._settings.default_server else []),
                ]
                urls = [self._base + path.rstrip("/") + slash for path in paths for slash in ("", "/")]
                own = [backend.settings.audience] if backend.settings.audience else urls
                found = frozenset([*own, *([oidc.audience] if oidc and oidc.audience else [])])
            self._audiences[server] = found
        return found

    def metadata(self, path: str) -> dict[str, Any] | None:
        """The protected resource's metadata, if that is what the path asks for."""
        oidc = self._settings.oidc
        if oidc is None or not path.startswith(METADATA_PATH):
            return None
        # RFC 9728 puts the whole public path last. An ingress that routes by prefix needs it first, and strips it.
        rest, backends = path.removeprefix(METADATA_PATH), self._router.backends
        paths = [rest, rest.removeprefix(urlsplit(self._base).path)]
        name = implied_server(self._settings) or ""
        if not rest and name in backends:
            paths = [backends[name].path if self._settings.default_server else PREFIX + name]
        for own in paths:
            if (route := self._router.find(own)) and route.is_endpoint and not route.is_model:
                scopes = self._mapped_scopes(route.backend.name).union(oidc.login_scopes)
                return {
                    "resource": self._resource(route, self._base + own),
                    "authorization_servers": [oidc.issuer],
                    "bearer_methods_supported": ["header"],
                } | ({"scopes_supported": sorted(scopes)} if scopes else {})
        return None

    def challenge(self, refusal: Refusal, server: str | None, path: str) -> bytes:
        parts = {"realm": "sidecar"}
        if refusal.reason is not Reason.UNAUTHENTICATED:  # RFC 6750, section 3.1
            parts["error"] = "insufficient_scope" if refusal.reason is Reason.INSUFFICIENT_SCOPE else "invalid_token"
        if (oidc := self._settings.oidc) is not None:
            if scopes := refusal.details.get("scopes", oidc.login_scopes):
                parts["scope"] = " ".join(scopes)
            if server is not None and server in self._router.backends:
                route = self._router.find(path)
                own = route.backend.path if route and not route.prefix and route.is_endpoint else PREFIX + server
                parts["resource_metadata"] = self._base + METADATA_PATH + own.rstrip("/")
        return raw("Bearer " + ", ".join(f'{name}="{value}"' for name, value in parts.items()))

    async def _verify(self, verifier: "Verifier", token: str, server: str | None, now: float) -> Identity:
        held = verifier.last_scopes(token)
        try:
            return await verifier.verify(token, self.audiences(server), now)
        except TokenRefused as refused:
            refusal = Refusal(refused.reason, refused.cause)
            # A client tries a call again only once, so the new login must give back what it had stepped up to.
            if held and verifier.oidc.login_scopes and not refused.is_outage:
                kept = self._mapped_scopes(server).intersection(held)
                refusal.details = {"scopes": sorted(kept.union(verifier.oidc.login_scopes))}
            raise refusal from None

    def _mapped_scopes(self, server: str | None) -> set[str]:
        maps = (policy for policy in self._settings.policies if isinstance(policy, ToolScopes))
        return mapped_scopes(policy for policy in maps if passes(server, policy.servers))

    @property
    def _base(self) -> str:
        return (self._settings.public_url or self.own_url).rstrip("/")

    def _resource(self, route: Route, url: str) -> str:
        """What clients ask a token for. They accept only the address that they called, or one above it."""
        accepted = self.audiences(route.backend.name)
        above = [audience for audience in accepted if f"{url}/".startswith(audience.rstrip("/") + "/")]
        return url if url in accepted or not above else max(above, key=len)


def _bearer(request: Request) -> str:
    scheme, _, credential = request.fields.get(b"authorization", b"").partition(b" ")
    return text(credential.strip()) if scheme.lower() == b"bearer" else ""
