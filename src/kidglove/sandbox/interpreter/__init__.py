"""A lasting Python in a sandbox: IPython's kernel, reached through one command's input and output."""

from kidglove.sandbox.interpreter.execution import Execution, ExecutionError, ExecutionResult, Output
from kidglove.sandbox.interpreter.interpreter import Interpreter

__all__ = ["Execution", "ExecutionError", "ExecutionResult", "Interpreter", "Output"]
