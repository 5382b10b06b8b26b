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
    from kidglove.integrations.bash.tool import BashTool
    from kidglove.integrations.desktop.desktop import Desktop
    from kidglove.policy.model import Policy
    from kidglove.sandbox.async_pool import AsyncPool
    from kidglove.sandbox.asynchronous import AsyncProcess, AsyncSandbox
    from kidglove.sandbox.pool import Pool
    from kidglove.sandbox.process import Process
    from kidglove.sandbox.results import Denial, Pty, Result
    from kidglove.sandbox.sandbox import Sandbox
    from kidglove.storage.layers.snapshots import Snapshot
    from kidglove.training.environment import Environment
    from kidglove.training.episode import Difference, Step
    from kidglove.training.grading import Grade
    from kidglove.training.task import Task

__all__ = [
    "Access",
    "Answer",
    "AsyncPool",
    "AsyncProcess",
    "AsyncSandbox",
    "BashTool",
    "Denial",
    "Desktop",
    "Difference",
    "Environment",
    "Grade",
    "KidgloveError",
    "NodeLostError",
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

# Loaded on first use: the zygote imports this package too, and must stay small.
_MODULES = {
    "sandbox.async_pool": ("AsyncPool",),
    "sandbox.asynchronous": ("AsyncProcess", "AsyncSandbox"),
    "sandbox.pool": ("Pool",),
    "sandbox.process": ("Process",),
    "sandbox.results": ("Denial", "Pty", "Result"),
    "sandbox.sandbox": ("Sandbox",),
    "approval.questions": ("Access", "Answer", "Question"),
    "integrations.desktop.desktop": ("Desktop",),
    "errors": ("KidgloveError", "NodeLostError", "PolicyError", "SandboxError", "TaskError"),
    "storage.layers.snapshots": ("Snapshot",),
    "policy.model": ("Policy",),
    "integrations.bash.tool": ("BashTool",),
    "training.environment": ("Environment",),
    "training.episode": ("Difference", "Step"),
    "training.grading": ("Grade",),
    "training.task": ("Task",),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(__import__(f"kidglove.{module}", fromlist=names), name)
                return globals()[name]
        raise AttributeError(f"module 'kidglove' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
