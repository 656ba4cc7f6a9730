"""The rule for public addresses, on strings alone: nothing here opens a socket."""

from ipaddress import IPv4Address

import pytest

from prong.images.addresses import is_public

PUBLIC = ["8.8.8.8", "100.63.255.255", "100.128.0.0", "172.15.255.255", "172.32.0.0", "223.1.1.1"]
NOT_PUBLIC = [
    *("0.0.0.0", "0.1.2.3", "10.0.0.1", "100.64.0.1", "100.100.100.200", "127.0.0.1", "127.9.9.9"),
    *("168.63.129.16", "169.254.169.254", "172.16.0.1", "172.31.255.255", "192.0.0.192"),
    *("192.0.2.1", "192.168.1.1", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
]


@pytest.mark.parametrize("address", PUBLIC + NOT_PUBLIC)
def test_an_ipv4_address_is_judged_alike_in_every_form(address):
    digits = IPv4Address(address).packed.hex(":", 2)
    mapped, nat64, six_to_four = f"::ffff:{address}", f"64:ff9b::{digits}", f"2002:{digits}::1"
    for form in (address, mapped, nat64, six_to_four, f"2606:4700::5efe:{digits}"):
        assert is_public(form) == (address in PUBLIC), form


def test_only_global_unicast_ipv6_is_public():
    assert all(map(is_public, ["2606:4700:4700::1111", "2001:4860:4860::8888", "2a00:1450::1"]))
    others = [
        *("::", "::1", "::8.8.8.8", "::ffff:0:10.0.0.1", "64:ff9b:1::1", "100::1", "2001::1"),
        *("2001:db8::1", "3fff::1", "fc00::1", "fd00:ec2::254", "fe80::1%eth0", "fec0::1"),
        "ff0e::1",
    ]
    assert not [*filter(is_public, others)]


def test_what_is_no_plain_address_is_not_public():
    assert not [*filter(is_public, ["", "localhost", "2130706433", "127.1", "010.0.0.1", "0x7f.1"])]
