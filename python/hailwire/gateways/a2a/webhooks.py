"""Posts to an address that a caller chose, which must not be a way into our own network."""

import asyncio
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

import httpx

from hailwire.rpc.errors import InvalidArgument, PermissionDenied, Unavailable

POST_SECONDS = 15
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Webhooks:
    def __init__(self, allowed_networks: Sequence[str]) -> None:
        self._allowed = [ipaddress.ip_network(each, strict=False) for each in allowed_networks]
        # No connection is kept: the pool goes by address, but a certificate is for one name.
        limits = httpx.Limits(max_connections=256, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(timeout=POST_SECONDS, limits=limits, trust_env=False)

    def check(self, url: str) -> httpx.URL:
        """Refuses what can be told without a look-up."""
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo:
            raise InvalidArgument("a webhook needs an http:// or https:// URL, without a user name")
        with suppress(ValueError):
            if not self._is_allowed("127.0.0.1" if parsed.host == "localhost" else parsed.host):
                raise InvalidArgument(f"{parsed.host} is private, and not in push_allowed_networks")
        return parsed

    async def post(self, url: str, headers: Mapping[str, str], body: bytes) -> None:
        """Connects to the very address that was checked, and follows no redirect."""
        target = self.check(url)
        try:
            async with asyncio.timeout(POST_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(
                    target.raw_host, None, type=socket.SOCK_STREAM
                )
                addresses = [str(each[4][0]) for each in found if self._is_allowed(str(each[4][0]))]
                if not addresses:
                    raise PermissionDenied(
                        f"{target.host} is private, and not in push_allowed_networks"
                    )
                status = await self._post_to(
                    sorted(addresses, key=lambda a: ":" in a)[0], target, headers, body
                )
        except (OSError, httpx.HTTPError) as error:
            raise Unavailable(f"cannot reach {target.host}: {type(error).__name__}") from None
        if not 200 <= status < 300:
            raise Unavailable(f"{target.host} answered {status}")

    async def close(self) -> None:
        await self._http.aclose()

    async def _post_to(
        self, address: str, target: httpx.URL, headers: Mapping[str, str], body: bytes
    ) -> int:
        named = {**headers, "host": target.netloc.decode()}
        tls = {"sni_hostname": target.raw_host.decode()}
        async with self._http.stream(
            "POST", target.copy_with(host=address), content=body, headers=named, extensions=tls
        ) as response:
            return response.status_code

    def _is_allowed(self, text: str) -> bool:
        address = ipaddress.ip_address(text)
        if isinstance(address, ipaddress.IPv6Address):
            translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
            address = address.ipv4_mapped or address.sixtofour or translated or address
        return (address.is_global and not address.is_multicast) or any(
            address in each for each in self._allowed
        )
