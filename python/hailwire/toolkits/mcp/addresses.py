"""Where a server that a model added may be."""

import asyncio
import ipaddress
import socket

from hailwire.rpc.errors import PermissionDenied, Unavailable
from hailwire.toolkits.mcp.config import Networks

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


async def allowed_address(host: str, networks: Networks) -> str:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise Unavailable(f"cannot find the host {host}") from None
    for address in sorted((str(each[4][0]) for each in found), key=lambda each: ":" in each):
        if _is_allowed(ipaddress.ip_address(address), networks):
            return address
    raise PermissionDenied(f"{host} is private, and not in allowedNetworks of the owner's mcp.json")


def _is_allowed(ip: ipaddress.IPv4Address | ipaddress.IPv6Address, networks: Networks) -> bool:
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or translated or ip
    is_special = ip.is_multicast or ip.is_reserved or getattr(ip, "is_site_local", False)
    return (ip.is_global and not is_special) or any(ip in each for each in networks)
