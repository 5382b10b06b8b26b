"""What an agent is told about its sandbox."""

from __future__ import annotations

from kidglove.policy.layering import READ_ONLY
from kidglove.policy.model import Policy
from kidglove.text import printable

_MOST_LISTED = 40

# bash reads this before a command of the agent's. A refusal then reaches the model with that command's output.
SHELL_HOOK = """\
if [[ $- == *c* && $SHLVL -le 3 && -r $KIDGLOVE_REFUSALS ]]; then
    exec {_kidglove_refusals}<"$KIDGLOVE_REFUSALS"
    mapfile -u "$_kidglove_refusals" _kidglove_lines
    _kidglove_tell() {
        local line told=$'\\n' count=0
        while ((count < 10)) && IFS= read -r -u "$_kidglove_refusals" line; do
            [[ $told == *$'\\n'"$line"$'\\n'* ]] && continue
            told+=$line$'\\n' count=$((count + 1))
            printf 'kidglove: %s\\n' "$line"
        done 2>/dev/null
        ((count == 0)) || echo 'kidglove: only the user can allow this, with `kidglove allow` in another terminal.'
    } >&2
    unset _kidglove_lines
    trap _kidglove_tell EXIT
fi
"""

_TEXT = """\
# Your sandbox

You run in a kidglove sandbox, together with every command that you start.

- You can write: {write}.
- You can also read: {read}. The user's other files are absent.
- You can connect to: {hosts}. Every other host is refused.
- {git}
- Files with secrets, such as `.env`, are shown without them. Keys and logins are placeholders, which work as they are.
- A change to editor settings, agent settings or git hooks is withheld until the user runs `kidglove apply`.
- The user's browser reaches a server of yours only on a published port: {ports}.

"Read-only file system", "Permission denied", a file that should exist, a name that does not resolve and a proxy's 403
can all be the sandbox. The file `$KIDGLOVE_REFUSALS` lists what it has refused. Do not look for a way around
a refusal. Say what you need and why, and ask the user to run one of these in another terminal. It takes effect at once.

    kidglove allow --allow-host HOST
    kidglove allow --read PATH
    kidglove allow --write PATH
    kidglove allow --git commit
    kidglove allow --publish PORT
"""


def for_model(policy: Policy, workspace: str | None) -> str:
    def listed(entries: list[str]) -> str:
        unique = list(dict.fromkeys(map(printable, entries)))
        return ", ".join(unique[:_MOST_LISTED] + ["and more"] * (len(unique) > _MOST_LISTED)) or "none"

    files = policy.filesystem
    own = [workspace] if workspace and policy.sandbox != READ_ONLY else []
    return _TEXT.format(
        write=listed([*own, *files.write, "a private home and /tmp"]),
        read=listed([*filter(None, [workspace] * (not own)), "the system's folders and toolchains", *files.read]),
        hosts=listed([str(rule) for rule in policy.network.allow]),
        git="You can make commits." if files.git == "commit" else "Git's history is read-only, so you cannot commit.",
        ports=listed([str(port) for port, _ in policy.publish]),
    )
