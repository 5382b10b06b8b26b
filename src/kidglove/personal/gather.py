"""All that the person's set-up adds to a sandbox with this policy."""

from __future__ import annotations

from kidglove.personal import tools
from kidglove.personal.additions import Additions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.backends.base import Backend
    from kidglove.policy.model import Policy


def gather(policy: Policy, backend: Backend, workspace: str | None, *, is_on_host: bool) -> Additions:
    """`is_on_host`: it has a workspace and the host's own toolchains, and so gets their settings."""
    additions = Additions(policy, backend, workspace)
    if not (backend.isolates and backend.has_egress):
        return additions
    if is_on_host:
        texts = tools.add_settings(additions)
        if (policy.network.allow or policy.network.setup or policy.profile) and any("//" in text for _, text in texts):
            from kidglove.personal import indexes

            indexes.follow(additions, texts)
        tools.add_caches(additions)
    if policy.gpu:
        tools.add_gpu(additions)
    if policy.ssh_agent:
        tools.add_ssh_files(additions)
    if policy.profile:
        from kidglove.personal import agent, profile

        profiles = [profile.named(name) for name in policy.profile]
        for add in (agent.add_agent, agent.add_instructions):
            for each in profiles:
                add(additions, each)
    return additions
