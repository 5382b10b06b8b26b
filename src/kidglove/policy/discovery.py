"""The policy that applies to a workspace: the defaults, then the user's file, then the project's."""

from __future__ import annotations

from kidglove.errors import PolicyError
from kidglove.policy import files
from kidglove.policy.layers import Layer, overlay
from kidglove.text import printable


def discover(workspace: str, chosen_file: str | None) -> Layer:
    base = files.user_layer()
    if chosen_file is not None:
        return _over_user_file(base, files.chosen_layer(chosen_file), chosen_file)
    path = files.find_project_file(workspace)
    if path is None or path == files.location_of(files.user_file()):
        return base

    from kidglove.policy.trust import require_trust

    project = files.read_project_file(path)
    require_trust(project, base)
    return _over_user_file(base, project.layer, path)


def _over_user_file(base: Layer, layer: Layer, path: str) -> Layer:
    try:
        return overlay(base, layer)
    except PolicyError as conflict:
        raise PolicyError(printable(f"{files.user_file()} and {path}: {conflict}")) from None
