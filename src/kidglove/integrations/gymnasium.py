"""A task as a Gymnasium environment: `gymnasium.make("kidglove.integrations.gymnasium:kidglove/Task-v0", task=...)`."""

import multiprocessing
import os
import string
from collections.abc import Sequence
from typing import Any

from kidglove.errors import KidgloveError
from kidglove.policy.model import Policy
from kidglove.training.environment import Environment
from kidglove.training.task import Task

try:
    import gymnasium
    from gymnasium.vector import utils as vector
except ImportError:
    raise KidgloveError('this needs Gymnasium: run `pip install ".[train]"` in a clone of kidglove') from None

SUBMIT = "submit"
_LONGEST = 1 << 16  # characters
_LONGEST_SAMPLE = 16
_SIZE_BYTES = 4
_SLOT = _SIZE_BYTES + 4 * _LONGEST


class AnyText(gymnasium.spaces.Text):
    """Gymnasium's Text holds only the characters that it lists. Samples are one short word of letters."""

    def __init__(self) -> None:
        super().__init__(_LONGEST, min_length=0, charset=string.ascii_letters)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and len(x) <= self.max_length

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return super().sample(mask, probability) if mask or probability else super().sample((_LONGEST_SAMPLE, None))

    @property
    def is_np_flattenable(self) -> bool:
        return False


class TaskEnv(gymnasium.Env[str, str]):
    """An action is a command, or "submit". The reward comes at the end. Other arguments are Environment's."""

    def __init__(self, task: Task | str | os.PathLike[str], policy: Policy | None = None, **options: Any) -> None:
        self.environment = Environment(task, policy, **options)
        self.observation_space, self.action_space = AnyText(), AnyText()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        instruction = self.environment.reset(int(self.np_random.integers(1 << 32)) if seed is None else seed)
        return instruction[:_LONGEST], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if isinstance(action, str) and action.strip() == SUBMIT:
            return "", self.environment.grade().reward, True, False, {}
        step = self.environment.step(action)
        reward = self.environment.grade().reward if step.truncated else 0.0
        info = {"exit_code": step.exit_code, "limit": step.limit or "", "state_hash": step.state_hash}
        return step.output[:_LONGEST], reward, False, step.truncated, info

    def close(self) -> None:
        self.environment.close()


class _SharedTexts(Sequence[str]):
    """AsyncVectorEnv reads its shared memory once, and expects a view that follows it. A string cannot be one."""

    def __init__(self, memory: Any, count: int) -> None:
        self._memory, self._count = memory, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return tuple(map(self._text, range(self._count)))[index]

    def __deepcopy__(self, _: object) -> tuple[str, ...]:
        return tuple(map(self._text, range(self._count)))

    def _text(self, index: int) -> str:
        start = index * _SLOT + _SIZE_BYTES
        size = int.from_bytes(self._memory[start - _SIZE_BYTES : start])
        return bytes(self._memory[start : start + size]).decode()


@vector.create_shared_memory.register(AnyText)
def _create(space: AnyText, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return ctx.Array("c", n * _SLOT)


@vector.read_from_shared_memory.register(AnyText)
def _read(space: AnyText, shared_memory: Any, n: int = 1) -> _SharedTexts:
    return _SharedTexts(shared_memory, n)


@vector.write_to_shared_memory.register(AnyText)
def _write(space: AnyText, index: int, value: str, shared_memory: Any) -> None:
    data = value.encode(errors="replace")
    shared_memory[index * _SLOT : index * _SLOT + _SIZE_BYTES + len(data)] = len(data).to_bytes(_SIZE_BYTES) + data


gymnasium.register("kidglove/Task-v0", entry_point=f"{__name__}:TaskEnv")
