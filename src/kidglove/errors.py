"""The exceptions that kidglove raises. Each message names the cause and the fix."""


class KidgloveError(Exception):
    """The base of kidglove's own exceptions."""


class PolicyError(KidgloveError):
    """The policy is invalid, not trusted, or asks for something the back end cannot enforce."""


class SandboxError(KidgloveError):
    """The sandbox could not start, or is no longer running."""


class NodeLostError(SandboxError):
    """The cluster's node on which the sandbox ran has died. The work can be tried again in another sandbox."""


class TaskError(KidgloveError):
    """A training task is invalid, its setup failed, or its grader gave no reward."""
