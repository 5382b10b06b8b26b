"""Addresses here are only classified, never dialled."""

from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kidglove.network.address_kinds import classify

KINDS = {
    "public": "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1",
    "loopback": "127.0.0.1 127.255.0.9 ::1",
    "private": "10.0.0.1 172.31.255.255 192.168.0.1 100.64.0.1 fd00::1",
    "link-local": "169.254.1.1 fe80::1 fe80::1%eth0",
    "metadata": "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254",
    "reserved": "0.0.0.0 :: 224.0.0.1 255.255.255.255 198.19.0.1 192.0.2.1 2001:db8::1 ff02::1 100::1",
}


@pytest.mark.parametrize(("kind", "address"), [(kind, each) for kind in KINDS for each in KINDS[kind].split()])
def test_kinds(kind, address):
    assert classify(address) == kind


@given(st.ip_addresses(v=4) | st.sampled_from([each for each in " ".join(KINDS.values()).split() if "." in each]))
def test_mapped_and_nat64_forms_are_what_they_wrap(address):
    for prefix in ("::ffff:", "64:ff9b::", "64:ff9b:1::"):
        assert classify(f"{prefix}{address}") == classify(str(address))


def test_other_tunnels_are_looked_through():
    teredo = IPv6Address(int(IPv6Address("2001:0:808:808::")) | (0x7F000001 ^ 0xFFFFFFFF))
    for address in ("::127.0.0.1", "2002:7f00:1::", str(teredo), "64:ff9b:1:7f00:0:100:808:808"):
        assert classify(address) == "loopback"
