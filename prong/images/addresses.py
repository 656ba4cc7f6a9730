"""Which IP addresses are on the public internet."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_ISATAP_IDS = (0x0000_5EFE, 0x0200_5EFE)
# Some versions of Python call these global. The last is Azure's address for a machine's own host.
_SPECIAL = [*map(ip_network, ("192.0.0.0/24", "2001::/23", "3fff::/20", "168.63.129.16/32"))]


def is_public(address: str) -> bool:
    """Whether a numeric address, and any IPv4 address that it stands for, is public."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    return _is_global(parsed) if isinstance(parsed, IPv4Address) else _is_public_v6(parsed)


def _is_public_v6(address: IPv6Address) -> bool:
    last_four = IPv4Address(address.packed[-4:])
    if address.ipv4_mapped is not None or address in _NAT64:
        return _is_global(last_four)
    if int.from_bytes(address.packed[8:12]) in _ISATAP_IDS and not _is_global(last_four):
        return False
    return address in _GLOBAL_UNICAST and _is_global(address.sixtofour or address)


def _is_global(address: IPv4Address | IPv6Address) -> bool:
    is_special = address.is_multicast or any(address in network for network in _SPECIAL)
    return address.is_global and not is_special
