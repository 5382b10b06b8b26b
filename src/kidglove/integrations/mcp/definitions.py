"""The tools, as a model sees them."""

from typing import Any

from mcp import types
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kidglove.integrations.mcp.text_files import MOST_LINES, Unfit
from kidglove.policy.layering import FULL_ACCESS, NEVER, ON_FAILURE
from kidglove.policy.model import Policy
from kidglove.sandbox.interpreter.installation import is_installed
from kidglove.text import excerpt

_PATH = "Absolute, or relative to the workspace (not to the shell's current folder)."
_MOST_PROBLEMS = 5


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Run(Arguments):
    """Run a bash command. The shell persists: its folder, variables and background jobs last between calls. There is
    no terminal and no input. Long output is cut in the middle. A refusal says what was refused, and why."""

    command: str
    timeout: float | None = Field(None, gt=0, description="Seconds until it is interrupted. The default is 120.")


class RunWithAccess(Run):
    read: list[str] = Field([], description="Paths outside the sandbox that it needs to read. The user is asked.")
    write: list[str] = Field([], description="Paths that it needs to write. The user is asked.")
    hosts: list[str] = Field([], description="Each HOST[:PORT] that it needs to reach. The user is asked.")
    git_commit: bool = Field(False, description="It needs to write to the git repository. The user is asked.")
    unsandboxed: bool = Field(False, description="Run it outside the sandbox: a last resort. The user is asked.")
    reason: str = Field("", description="Why it needs that access, in one sentence for the user.")


class RunCode(Arguments):
    """Run Python in a lasting IPython kernel, with numpy, pandas and matplotlib. Variables and imports last between
    calls. It returns what was printed, the last value, plots as pictures, and any error. Long output is cut."""

    code: str
    timeout: float = Field(120, gt=0, description="Seconds until it is interrupted. Variables are kept.")


class Read(Arguments):
    """Read a text file. Each line is shown as its number, a tab and its text."""

    path: str = Field(description=_PATH)
    offset: int = Field(1, ge=1, description="The first line to show.")
    limit: int = Field(MOST_LINES, ge=1, description=f"How many lines to show, up to {MOST_LINES}.")


class Write(Arguments):
    """Create a file and the folders above it, or replace all that a file holds. To change part of one, use edit."""

    path: str = Field(description=_PATH)
    content: str


class Edit(Arguments):
    """Replace text that is in a file exactly once. The file's line endings, encoding and mode are kept."""

    path: str = Field(description=_PATH)
    old_text: str = Field(description="Exactly as in the file, with its indentation, and without line numbers.")
    new_text: str


class Definitions:
    def __init__(self, policy: Policy) -> None:
        may_ask = policy.approval not in (NEVER, ON_FAILURE) and policy.sandbox != FULL_ACCESS
        self._models: dict[str, type[Arguments]] = {
            "run": RunWithAccess if may_ask else Run,
            "read": Read,
            "write": Write,
            "edit": Edit,
        }
        is_open = policy.approval != NEVER or policy.sandbox == FULL_ACCESS or bool(policy.network.allow or policy.mcp)
        self.tools = [
            self._tool("run", Run, "Run a command", open_world_hint=is_open),
            self._tool("read", Read, "Read a file", read_only_hint=True, destructive_hint=False, idempotent_hint=True),
            self._tool("write", Write, "Write a file", idempotent_hint=True),
            self._tool("edit", Edit, "Edit a file"),
        ]
        if is_installed():
            self._models["run_code"] = RunCode
            self.tools.append(self._tool("run_code", RunCode, "Run Python", open_world_hint=is_open))

    def parse(self, name: str, arguments: dict[str, Any]) -> Arguments:
        if name not in self._models:
            raise Unfit(f"there is no tool {excerpt(name)}: the tools are {', '.join(self._models)}")
        model = self._models[name]
        try:
            # Models send null for what they mean to leave out.
            return model.model_validate({key: value for key, value in arguments.items() if value is not None})
        except ValidationError as error:
            problems = [f"{excerpt(str(each['loc'][0]))}: {each['msg']}" for each in error.errors()[:_MOST_PROBLEMS]]
            raise Unfit(f"{'; '.join(problems)}. The arguments of {name} are {', '.join(model.model_fields)}") from None

    def _tool(self, name: str, described_by: type[Arguments], title: str, **hints: Any) -> types.Tool:
        schema = self._models[name].model_json_schema()
        schema.pop("description", None)
        usual = {"read_only_hint": False, "destructive_hint": True, "idempotent_hint": False, "open_world_hint": False}
        return types.Tool(
            name=name,
            title=title,
            description=" ".join((described_by.__doc__ or title).split()),
            input_schema=schema,
            annotations=types.ToolAnnotations.model_validate(usual | hints),
        )
