"""For back ends with no mounts of their own: a sandbox's private folders are plain ones, in its session."""

from __future__ import annotations

from kidglove.backends.base import Layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.base import Spec
    from kidglove.host.sessions import Session


def lay_out(workspace: str | None, kept_home: str | None, session: Session, *, has_settings: bool = True) -> Layout:
    return Layout(
        workspace=workspace or session.scratch("workspace"),
        home=kept_home or session.scratch("home"),
        temp=session.scratch("tmp"),
        settings=session.scratch("settings") if has_settings else "",
    )


def write_settings(spec: Spec) -> None:
    for name, content in spec.settings:
        with open(f"{spec.layout.settings}/{name}", "wb") as file:
            file.write(content)
