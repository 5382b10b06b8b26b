"""Building an image: a base, and commands that each run in a sandbox of their own."""

from collections.abc import Callable, Sequence

from kidglove.errors import KidgloveError
from kidglove.policy.layering import Filesystem, Layer
from kidglove.policy.model import Policy
from kidglove.sandbox.results import Result
from kidglove.sandbox.sandbox import Sandbox
from kidglove.storage.images import image_store, layout
from kidglove.storage.images.staging import StagingArea


class StepFailed(KidgloveError):
    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


def build(
    name: str, base: str, commands: Sequence[str], policy: Policy, *, tell: Callable[[str], None], output: int
) -> str:
    """Returns the new image's id. What the commands print goes to the descriptor `output`."""
    name = image_store.new_name(name)
    if not all(command.strip() for command in commands):
        raise KidgloveError("a step is empty: give each --run a command")
    if policy.credentials or policy.env.passed or policy.env.set:
        tell("the policy's credentials and variables are left out of a build, so that none can reach the image")
    image = image_store.obtain(base, progress=True)
    for number, command in enumerate(commands, 1):
        step, key = f"step {number} of {len(commands)}", image_store.step_key(image, command)
        with StagingArea() as staging, staging.alone(f"step-{key}"):
            if known := image_store.cached_step(key):
                tell(f"{step} is cached: {command}")
                image = known
                continue
            tell(f"{step}: {command}")
            with Sandbox(policy=for_step(policy, image.id)) as box:
                process = box.start(
                    command, cwd=image.workdir or "/", user="root", setup=True, merge_stderr=True, stdout=output
                )
                process.close_stdin()
                result = process.wait()
                if result.exit_code or result.limit:
                    raise StepFailed(f"{step} failed with status {result.exit_code}, so {name} was not made", result)
                image = image_store.keep_step(staging, image, key, box.snapshot())
    layout.set_name(name, image.id)
    return image.id


def for_step(policy: Policy, image_id: str) -> Policy:
    """A step cannot write down what it never sees: it has no variable, credential, broker or folder of the host."""
    stated = policy._layer
    return Policy._of(
        Layer(
            backend=stated.backend,
            isolation=stated.isolation,
            image=image_id,
            filesystem=Filesystem(hide=stated.filesystem.hide),
            limits=stated.limits,
            network=stated.network,
            commands=stated.commands,
        )
    )
