"""A sandbox for what AI agents run.

    with Sandbox(workspace=".") as box:
        print(box.run("make test").stdout)

The names in `__all__` are the public interface. Every submodule is private.
"""

from kidglove.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kidglove.api.async_pool import AsyncPool
    from kidglove.api.asynchronous import AsyncProcess, AsyncSandbox
    from kidglove.api.pool import Pool
    from kidglove.api.process import Process
    from kidglove.api.results import Denial, Pty, Result
    from kidglove.api.sandbox import Sandbox
    from kidglove.approval.questions import Access, Answer, Question
    from kidglove.desktop.desktop import Desktop
    from kidglove.errors import KidgloveError, NodeLostError, PolicyError, SandboxError, TaskError
    from kidglove.layers.snapshots import Snapshot
    from kidglove.policy.model import Policy
    from kidglove.tools.bash import BashTool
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
    "api.async_pool": ("AsyncPool",),
    "api.asynchronous": ("AsyncProcess", "AsyncSandbox"),
    "api.pool": ("Pool",),
    "api.process": ("Process",),
    "api.results": ("Denial", "Pty", "Result"),
    "api.sandbox": ("Sandbox",),
    "approval.questions": ("Access", "Answer", "Question"),
    "desktop.desktop": ("Desktop",),
    "errors": ("KidgloveError", "NodeLostError", "PolicyError", "SandboxError", "TaskError"),
    "layers.snapshots": ("Snapshot",),
    "policy.model": ("Policy",),
    "tools.bash": ("BashTool",),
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
