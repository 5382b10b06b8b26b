"""Codex's permission profiles: [permissions.NAME]."""

from __future__ import annotations

import os

from kidglove.integrations.importers import hosts, paths
from kidglove.integrations.importers.draft import Draft
from kidglove.integrations.importers.reading import Table, checked_text, one_of
from kidglove.policy.layers import FULL_ACCESS, READ_ONLY, WORKSPACE_WRITE
from kidglove.policy.paths import absolute, is_within
from kidglove.policy.patterns import has_wildcards

_BUILT_IN = {":read-only": READ_ONLY, ":workspace": WORKSPACE_WRITE, ":danger-full-access": FULL_ACCESS}
_WORKSPACE = (":workspace_roots", ":project_roots", ":cwd")
_TEMPORARY = (":tmpdir", ":slash_tmp")
_MAX_PARENTS = 32

Entries = dict[str, tuple[str, str]]  # a path, relative only if to the project, with its place and its access


def convert(draft: Draft, profiles: Table, name: str, is_proxied: bool) -> bool:
    """Return whether the network is on."""
    chain, base = _lineage(profiles, name)
    if not chain:
        draft.sandbox = _BUILT_IN[base or ":read-only"]
        return False
    entries: Entries = {}
    if base:
        entries["/"] = ("extends", "read")
        entries["."] = ("extends", "read" if base == ":read-only" else "write")
    for profile in chain:
        entries |= _entries(draft, profile.table("filesystem"))
    _filesystem(draft, entries)
    return _network(draft, [profile.table("network") for profile in chain], is_proxied)


def open_network(draft: Draft, place: str, is_proxied: bool) -> None:
    if is_proxied:
        draft.note(place, "only hosts that a rule or profile lists are allowed, since features.network_proxy is set")
    else:
        draft.hosts.append("*")
        draft.note(place, "narrowed to public hosts, on ports 80 and 443")


def _lineage(profiles: Table, first: str) -> tuple[list[Table], str | None]:
    """Return the profile after its parents, and the built-in profile that they extend."""
    defined, place = dict(profiles.items()), "default_permissions"
    chain: list[Table] = []
    name: str | None = first
    while name is not None and name not in _BUILT_IN:
        if name not in defined:
            raise ValueError(f"{place}: [permissions] has no profile of that name: add it to the file")
        if len(chain) == _MAX_PARENTS:
            raise ValueError(f"{place}: profiles extend each other in a circle, or more than {_MAX_PARENTS} deep")
        chain.insert(0, profiles.child(defined[name], profiles.at(name)))
        name, place = chain[0].text("extends"), chain[0].at("extends")
    return chain, name


def _entries(draft: Draft, table: Table) -> Entries:
    entries = {}
    for key, value in table.items():
        if key == "glob_scan_max_depth":  # kidglove searches to any depth
            continue
        for inner, stated in value.items() if isinstance(value, dict) else [(".", value)]:
            place = table.at(key) if inner == "." else Table(None, table.at(key)).at(inner)
            access = one_of(stated, ("read", "write", "deny", "none"), place).replace("none", "deny")
            root = "." if key in _WORKSPACE else "/" if key == ":root" else key
            if not root.startswith(":"):
                entries[os.path.normpath(checked_text(f"{root}/{inner}", place))] = (place, access)
            elif access == "deny" and key not in _TEMPORARY:
                raise ValueError(f"{place}: this restriction cannot be expressed: name the paths instead")
            else:
                draft.note(place, "left out: a sandbox has the system's folders, and a temporary folder of its own")
    return entries


def _filesystem(draft: Draft, entries: Entries) -> None:
    """In Codex the most specific entry wins. Here a denial does, which is never wider."""
    project = draft.site.project
    real = {
        text: os.path.realpath(absolute(text if text.startswith(("/", "~/")) or text == "~" else f"./{text}", project))
        for text in entries
    }
    holders = [(len(path), entries[text][1]) for text, path in real.items() if is_within(project, path)]
    own = {access for length, access in holders if length == max(holders)[0]}
    draft.sandbox = WORKSPACE_WRITE if own == {"write"} else READ_ONLY
    if not own:
        draft.hide += paths.denials(draft, "permissions", ".")
    if "/" not in entries:
        draft.note("permissions", "a sandbox always sees the system's folders and the toolchains on PATH")
    writable = tuple(real[text].rstrip("/") + "/" for text, (_, access) in entries.items() if access == "write")
    for text, (place, access) in entries.items():
        if access == "deny":
            draft.hide += paths.denials(draft, place, text)
        elif access == "write":
            paths.grant(draft, draft.write, place, text)
        elif has_wildcards(text) or f"{real[text]}/".startswith(writable):
            draft.protect += paths.denials(draft, place, text)
        elif text != "/":
            paths.grant(draft, draft.read, place, text)


def _network(draft: Draft, tables: list[Table], is_proxied: bool) -> bool:
    enabled = [(table, flag) for table in tables if (flag := table.flag("enabled")) is not None]
    allowed = []
    for table in tables:
        domains = table.table("domains")
        for key, value in domains.items():
            place, name = domains.at(key), checked_text(key, domains.at(key))
            names = [name[1:], name[3:]] if name.startswith("**.") else [name]  # ** takes in the domain itself
            for each in names:
                if one_of(value, ("allow", "deny", "none"), place) == "allow":
                    allowed.append((place, each))
                else:
                    hosts.deny(draft, place, each)
        table.flag("allow_local_binding")  # a sandbox's own loopback is always there
    if not enabled or not enabled[-1][1]:
        for place, _ in allowed:
            draft.note(place, "left out: the network is not enabled")
        return False
    if unknown := [place for table in tables for place in table.unread()]:
        draft.note(", ".join(unknown), "no host is allowed, since this may restrict the network")
        return False
    for place, name in allowed:
        if name == "*":
            open_network(draft, place, is_proxied=False)
        else:
            hosts.allow(draft, place, name)
    if not allowed:
        open_network(draft, enabled[-1][0].at("enabled"), is_proxied)
    return True
