"""OAuth for one remote server, on the SDK's client, with its tokens in the home."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx2
from mcp.client import oauth

from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.text_files import read_text
from daemon_runtime.home import Home
from daemon_runtime.mcp.plain_http import check_transport
from daemon_runtime.mcp.remote.access import Access
from daemon_runtime.mcp.remote.shared_token import FOLDER, AccessToken, SharedToken
from daemon_runtime.store.token import is_loopback

# The SDK renews a token this long before it ends, or halfway through a shorter life.
_EARLY_SECONDS = 30.0
# While the authorization server is down, a token that still works is not renewed more often than this.
_RETRY_SECONDS = 5.0
_ASSERTION_SECONDS = 300

logging.getLogger("mcp").addHandler(logging.NullHandler())


class _StatedEndpoints(oauth.OAuthSteps):
    """For an entry that says where to sign in, because its server does not."""

    def __init__(self, metadata: oauth.AuthorizationServerMetadata) -> None:
        self._metadata = metadata

    async def discover(self, ctx: oauth.StepContext, /) -> oauth.Discovery:
        return oauth.Discovery(authorization_server=self._metadata, resource=ctx.settings.resource or ctx.server_url)


class SignIn:
    """Its methods raise GrantgateError, whose text holds no token and no secret."""

    def __init__(self, url: str, access: Access, environ: Mapping[str, str]) -> None:
        self._url, self._access, self._client, self._environ = url.strip(), access, access.oauth, environ
        self._shared = SharedToken(Home.from_environment(environ), url, access)
        self._store = oauth.FileOAuthStore(self._shared.home.folder(FOLDER), encryption_key=None)

    async def log_in(self, more_scopes: Sequence[str] = ()) -> oauth.Tokens:
        """Waits for a person in a browser, unless the entry has client credentials."""
        with self._explained():
            auth = await self._auth()
            if self._client.is_headless:
                await auth.refresh()
            else:
                params = {"error": "insufficient_scope", "scope": " ".join(more_scopes)}
                challenge = oauth.Challenge(server_url=self._url, params=params) if more_scopes else None
                await oauth.authorize_in_browser(auth, challenge)
            with self._shared.locked():
                return await self._share(auth)

    async def renew(self, rejected: str | None) -> None:
        """Under the shared token's lock."""
        with self._explained():
            auth = await self._auth()
            await auth.get_access_token(rejected_token=rejected)
            await self._share(auth)

    async def log_out(self) -> bool:
        """Whether the authorization server has revoked the tokens too."""
        with self._explained(), self._shared.locked():
            self._shared.write(None)
            try:
                auth = await self._auth()
            except (oauth.OAuthError, httpx2.HTTPError):
                auth = self._app()
            return await auth.delete_tokens()

    async def _share(self, auth: oauth.UserAuth) -> oauth.Tokens:
        if (tokens := await auth.get_tokens()) is None:
            raise oauth.AuthorizationRequiredError
        renew_at = None
        if (end := tokens.expires_at) is not None:
            renew_at = end - min(_EARLY_SECONDS, (end - tokens.issued_at) / 2)
            renew_at = renew_at if renew_at > time.time() else min(time.time() + _RETRY_SECONDS, end)
        self._shared.write(AccessToken(tokens.access_token, renew_at))
        return tokens

    def _app(self, steps: oauth.OAuthSteps | None = None, **settings: Any) -> oauth.UserAuth:
        client = self._client
        chosen = oauth.ServerSettings(
            scopes=client.scopes.split() if client.scopes or settings.get("grant") else None,
            resource=client.resource or None,
            redirect_uri=client.redirect_uri or None,
            # The operator has registered that very address.
            allow_fixed_redirect_uri=bool(client.redirect_uri),
            allow_insecure_http=environment.is_on(self._environ, environment.ALLOW_HTTP),
            **settings,
        )
        # HTTP_PROXY would take what is meant for this machine onto the network.
        http = partial(httpx2.AsyncClient, trust_env=not is_loopback(httpx2.URL(self._url).host))
        app = oauth.OAuthApp(
            "grantgate", store=self._store, server_settings={self._url: chosen}, steps=steps, http_client_factory=http
        )
        return app.auth(self._url, user_id="home", account=self._shared.id)

    async def _auth(self) -> oauth.UserAuth:
        client, stated = self._client, await self._stated_endpoints()
        steps = _StatedEndpoints(stated) if stated else None
        issuer = stated.issuer if stated else client.issuer or None
        if not client.client_id:
            return self._app(steps, issuer=issuer)
        if issuer is None:
            # The issuer of the first sign-in stays, so a server that names another cannot draw the secret there.
            tokens = await (unbound := self._app()).get_tokens()
            issuer = (tokens or await unbound.discover()).authorization_server.issuer
        registered = oauth.RegisteredClient(
            issuer=issuer,
            client_id=client.client_id,
            client_secret=client.client_secret or None,
            assertion_provider=self._assertion if client.private_key_file else None,
        )
        return self._app(steps, client=registered, grant=oauth.client_credentials if client.is_headless else None)

    async def _stated_endpoints(self) -> oauth.AuthorizationServerMetadata | None:
        client = self._client
        if url := client.auth_server_metadata_url:
            check_transport(url, {"": ""}, self._environ)
            async with httpx2.AsyncClient(trust_env=not is_loopback(httpx2.URL(url).host)) as http:
                answer = (await http.get(url)).raise_for_status()
            metadata = oauth.AuthorizationServerMetadata.model_validate_json(answer.content)
        elif client.token_url:
            start = httpx2.URL(client.authorization_url or client.token_url)
            metadata = oauth.AuthorizationServerMetadata(
                issuer=client.issuer or f"{start.scheme}://{start.netloc.decode()}",
                authorization_endpoint=client.authorization_url or None,
                token_endpoint=client.token_url,
                code_challenge_methods_supported=("S256",),
            )
        else:
            return None
        for endpoint in filter(None, [metadata.token_endpoint, metadata.authorization_endpoint]):
            check_transport(endpoint, {"": ""}, self._environ)
        return metadata

    async def _assertion(self, audience: str) -> str:
        from cryptography.hazmat.primitives.asymmetric import ec, rsa
        from cryptography.hazmat.primitives.serialization import load_pem_private_key
        from joserfc import jwk, jwt

        pem = (await asyncio.to_thread(read_text, self._client.private_key_file)).encode()
        key: jwk.Key
        if isinstance(private := load_pem_private_key(pem, None), rsa.RSAPrivateKey):
            key, algorithm = jwk.RSAKey.import_key(pem), "RS256"
        elif isinstance(private, ec.EllipticCurvePrivateKey):
            key, algorithm = jwk.ECKey.import_key(pem), f"ES{min(private.key_size, 512)}"
        else:
            key, algorithm = jwk.OKPKey.import_key(pem), "Ed25519"
        me, now = self._client.client_id, int(time.time())
        claims = {"iss": me, "sub": me, "aud": audience, "iat": now, "exp": now + _ASSERTION_SECONDS}
        return jwt.encode({"alg": algorithm}, claims | {"jti": secrets.token_hex(16)}, key, algorithms=[algorithm])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """The SDK keeps what a server wrote out of its messages, since that may quote a token."""
        name, command = f"server `{self._access.name}`", self._access.login_command
        try:
            yield
        except oauth.AuthorizationRequiredError:
            raise GrantgateError(f"{name} needs sign-in, since its last one has ended; run `{command}`") from None
        except oauth.PreRegistrationRequiredError as error:
            remedy = "register one there, and put its `clientId` and `callbackPort` in the entry's `oauth`"
            raise InputError(f"{error.issuer} does not register clients by itself; {remedy}") from None
        except oauth.AuthorizationFailedError as error:
            raise GrantgateError(f"the sign-in to {name} was not completed ({error}); run `{command}` again") from None
        except oauth.OAuthUnavailableError as error:
            raise GrantgateError(f"no token for {name} can be had now ({error}); try again later") from None
        except oauth.OAuthError as error:
            remedy = (
                "check `oauth.privateKeyFile`" if error.reason == "application_error" else "check its `url` and `oauth`"
            )
            raise GrantgateError(f"cannot get a token for {name} ({error}); {remedy}") from None
        except httpx2.HTTPError:
            raise GrantgateError(f"the `oauth.authServerMetadataUrl` of {name} gave no answer; check it") from None
        except (ValueError, httpx2.InvalidURL):
            raise InputError(f"an address or a scope in the `oauth` of {name} cannot be used; correct it") from None
