"""A sandbox for what AI agents run.

    with Sandbox(workspace=".") as box:
        print(box.run("make test").stdout)

The names in `__all__` are the public interface. Every submodule is private.
"""

from kidglove.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.approval.questions import Access, Answer, Question
    from kidglove.errors import KidgloveError, NodeLostError, PolicyError, SandboxError, TaskError
    from kidglove.integrations.bash.tool import AsyncBashTool, BashTool
    from kidglove.integrations.desktop.desktop import Desktop
    from kidglove.policy.model import Policy
    from kidglove.pool import AsyncPool, Pool
    from kidglove.sandbox.asynchronous import AsyncProcess, AsyncSandbox
    from kidglove.sandbox.interpreter.execution import Execution, ExecutionError, ExecutionResult, Output
    from kidglove.sandbox.process import Process
    from kidglove.sandbox.results import Denial, FileInfo, Pty, Result
    from kidglove.sandbox.sandbox import Sandbox
    from kidglove.storage.layers.snapshots import Snapshot
    from kidglove.storage.undo.actions import HistoryEntry
    from kidglove.training.environment import Environment
    from kidglove.training.episode import Difference, Step
    from kidglove.training.grading import Grade
    from kidglove.training.task import Task

__all__ = [
    "Access",
    "Answer",
    "AsyncBashTool",
    "AsyncPool",
    "AsyncProcess",
    "AsyncSandbox",
    "BashTool",
    "Denial",
    "Desktop",
    "Difference",
    "Environment",
    "Execution",
    "ExecutionError",
    "ExecutionResult",
    "FileInfo",
    "Grade",
    "HistoryEntry",
    "KidgloveError",
    "NodeLostError",
    "Output",
    "Policy",
    "PolicyError",
    "Pool",
    "Process",
    "Pty",
    "Question",
    "Result",
    "Sandbox",
    "SandboxError",
    "Snapshot",
    "Step",
    "Task",
    "TaskError",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Each name is loaded on first use, so that a program pays only for what it uses."""
        match name:
            case "Access" | "Answer" | "Question":
                from kidglove.approval import questions as module
            case "KidgloveError" | "NodeLostError" | "PolicyError" | "SandboxError" | "TaskError":
                import kidglove.errors as module
            case "AsyncBashTool" | "BashTool":
                from kidglove.integrations.bash import tool as module
            case "Desktop":
                from kidglove.integrations.desktop import desktop as module
            case "Policy":
                from kidglove.policy import model as module
            case "AsyncProcess" | "AsyncSandbox":
                from kidglove.sandbox import asynchronous as module
            case "AsyncPool" | "Pool":
                import kidglove.pool as module
            case "Execution" | "ExecutionError" | "ExecutionResult" | "Output":
                from kidglove.sandbox.interpreter import execution as module
            case "Process":
                from kidglove.sandbox import process as module
            case "Denial" | "FileInfo" | "Pty" | "Result":
                from kidglove.sandbox import results as module
            case "Sandbox":
                from kidglove.sandbox import sandbox as module
            case "HistoryEntry":
                from kidglove.storage.undo import actions as module
            case "Snapshot":
                from kidglove.storage.layers import snapshots as module
            case "Environment":
                from kidglove.training import environment as module
            case "Difference" | "Step":
                from kidglove.training import episode as module
            case "Grade":
                from kidglove.training import grading as module
            case "Task":
                from kidglove.training import task as module
            case _:
                raise AttributeError(f"module 'kidglove' has no attribute {name!r}")
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
