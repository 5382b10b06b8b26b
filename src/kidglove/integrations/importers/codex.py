"""Codex's config.toml."""

from __future__ import annotations

from fnmatch import fnmatchcase

from kidglove.integrations.importers import codex_profiles, commands, paths
from kidglove.integrations.importers.draft import ASK, Draft
from kidglove.integrations.importers.reading import Table, one_of
from kidglove.integrations.importers.secrets import secret_start
from kidglove.policy.layers import APPROVALS, FULL_ACCESS, MODES, ON_REQUEST, UNTRUSTED, WORKSPACE_WRITE

_FORCED_REMOVAL = ("rm -*f*", "rm * -*f*")  # what Codex calls dangerous, and asks about whatever the mode
_CORE_VARIABLES = ("PATH", "SHELL", "HOME", "LOGNAME", "USER", "TMPDIR")
_DEFAULT_EXCLUDES = ("*KEY*", "*SECRET*", "*TOKEN*")


def convert(draft: Draft, config: Table) -> bool:
    """Return whether the network is on, without which a rule that allows a host has no effect."""
    layers = [*_chosen_profile(config), config]

    def stating(key: str) -> Table:
        found = [layer for layer in layers if layer.get(key) is not None]
        return found[0] if found else config

    draft.approval = _approval(draft, stating("approval_policy"), config.table("projects"))
    is_proxied = any(layer.table("features").get("network_proxy") for layer in layers)
    mode = stating("sandbox_mode").choice("sandbox_mode", *MODES)
    profile = stating("default_permissions").text("default_permissions")
    is_online = False
    if profile is not None and mode is None:
        is_online = codex_profiles.convert(draft, config.table("permissions"), profile, is_proxied)
    elif mode is None:
        draft.note("sandbox_mode", "not stated, so it is read-only, as it is in a project that Codex does not trust")
    else:
        draft.sandbox = mode
        if profile is not None:
            draft.note("default_permissions", "left out: sandbox_mode overrides it")
        if mode == WORKSPACE_WRITE:
            is_online = _workspace(draft, config, is_proxied)
    if draft.sandbox == WORKSPACE_WRITE:
        _protect_roots(draft)
    _environment(draft, config.table("shell_environment_policy"))
    if config.table("hooks").get("PreToolUse"):
        commands.ask_in_place_of_hook(draft, "hooks.PreToolUse")
    draft.commands[ASK] += _FORCED_REMOVAL
    if draft.sandbox != FULL_ACCESS:
        draft.note(
            "defaults", "Codex shows every file and variable; add what is missed to filesystem.read and env.pass"
        )
    return is_online


def _protect_roots(draft: Draft) -> None:
    """Codex also keeps .git, .codex and .agents read-only, as kidglove always does."""
    for root in (None, *draft.write):
        draft.protect += paths.denials(draft, "defaults", ".aws", root)


def _chosen_profile(config: Table) -> list[Table]:
    name = config.text("profile")
    if name is None:
        return []
    profiles = config.table("profiles")
    if name not in dict(profiles.items()):
        raise ValueError("profile: [profiles] has none of that name, so its settings are unknown: add them to the file")
    return [profiles.child(dict(profiles.items())[name], profiles.at(name))]


def _approval(draft: Draft, layer: Table, projects: Table) -> str:
    value, place = layer.get("approval_policy"), layer.at("approval_policy")
    levels = {Table(entry, "projects").choice("trust_level", "trusted", "untrusted") for _, entry in projects.items()}
    if levels:
        draft.note("projects", "trust gives nothing; one untrusted project makes approval untrusted, unless stated")
    if value is None:
        return UNTRUSTED if "untrusted" in levels else ON_REQUEST
    if not isinstance(value, dict):
        return one_of(value, APPROVALS, place)
    kinds = layer.table("approval_policy").table("granular")
    if {kinds.flag(key) for key in ("sandbox_approval", "rules", "request_permissions")} == {True}:
        return ON_REQUEST
    draft.note(place, 'narrowed to "never": kidglove cannot refuse some kinds of question and ask others')
    return "never"


def _workspace(draft: Draft, config: Table, is_proxied: bool) -> bool:
    table = config.table("sandbox_workspace_write")
    for place, text in table.strings("writable_roots"):
        if text.startswith(("/", "~/")):
            paths.grant(draft, draft.write, place, text)
        else:
            draft.note(place, "left out: what it is relative to depends on where Codex finds the file")
    for key in ("exclude_slash_tmp", "exclude_tmpdir_env_var"):
        table.flag(key)  # the host's temporary folders are out of reach either way
    is_online = bool(table.flag("network_access"))
    if is_online:
        codex_profiles.open_network(draft, table.at("network_access"), is_proxied)
    return is_online


def _environment(draft: Draft, table: Table) -> None:
    inherit = table.choice("inherit", "all", "core", "none") or "all"
    only = [text for _, text in table.strings("include_only")]
    excluded = [text for _, text in table.strings("exclude")]
    if table.flag("ignore_default_excludes") is False:
        excluded += _DEFAULT_EXCLUDES
    replaced = dict(table.table("set").items())
    draft.leave_values(table.at("set"), list(replaced.items()))
    filters = table.table("filters")
    for pattern, action in filters.items():
        is_included = one_of(action, ("include", "exclude"), filters.at(pattern)) == "include"
        (only if is_included else excluded).append(pattern)
    if len(only) * len(excluded) > 100_000:
        raise ValueError(f"{table.at('exclude')}: its entries times those of include_only can be at most 100,000")

    def reaches(name: str) -> bool:
        is_inherited = inherit == "all" or (inherit == "core" and name in _CORE_VARIABLES)
        return is_inherited and name not in replaced and not _matches(name, excluded)

    for name in sorted(draft.site.passed_by_default):
        if not reaches(name) or (only and not _matches(name, only)):
            draft.withhold(name)
    for name in only:
        is_plain = name.isascii() and name.replace("*", "_").isidentifier() and secret_start(name) is None
        if is_plain and reaches(name) and not ("*" in name and (excluded or replaced)):
            draft.passed.append(name)
        else:
            draft.note(table.at("include_only"), "entries that are not inherited, or may be excluded, are left out")
    if draft.sandbox == FULL_ACCESS and (inherit != "all" or only or excluded or replaced):
        draft.sandbox = WORKSPACE_WRITE
        draft.note("shell_environment_policy", "narrowed to workspace-write: only a sandbox withholds variables")


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name.upper(), pattern.upper().replace("[", "[[]")) for pattern in patterns)
