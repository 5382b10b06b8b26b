"""`kidglove vm`."""

from argparse import ArgumentParser, Namespace

from kidglove import KidgloveError, Policy
from kidglove.backends.microvm import kernel
from kidglove.backends.microvm.backend import FLAVOURS, MicroVM
from kidglove.cli.output import say

_EXAMPLES = """examples:
  kidglove vm prepare
  kidglove vm prepare --kernel /boot/vmlinuz-$(uname -r)
  kidglove run --backend microvm -- uname -r"""


def configure(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    actions = parser.add_subparsers(dest="action", metavar="ACTION", title="actions", required=True)
    summary = "get a kernel, try KVM, and boot once so that later starts need not"
    description = f"{summary[0].upper()}{summary[1:]}."
    add = actions.add_parser("prepare", help=summary, description=description, epilog=_EXAMPLES).add_argument
    add("--kernel", metavar="FILE", help=f"a vmlinuz, vmlinux or .deb; default: {kernel.PACKAGE}, from apt")
    add("--modules", metavar="DIR", help="that kernel's modules; default: /lib/modules/RELEASE")
    names = ["microvm", *(f"microvm:{flavour}" for flavour in FLAVOURS)]
    add("--backend", choices=names, default=names[0], metavar="NAME", help=", ".join(names))


def main(options: Namespace) -> int:
    backend = MicroVM(options.backend.partition(":")[2] or None)
    if reason := backend.why_not_installed():
        raise KidgloveError(f"the {backend.name} back end cannot run here: {reason}")
    if options.modules is not None and options.kernel is None:
        raise KidgloveError("--modules belongs to a kernel: name that with --kernel")
    try:
        with kernel.installed(options.kernel, options.modules, say) as release:
            if backend.uses_qemu:
                say("trying KVM")
                backend.why_emulated(again=True)
            backend.boot_snapshot(Policy().limits, say)
    except OSError as error:
        raise KidgloveError(f"cannot prepare the VM: {error}") from None
    say(backend.warning or "the VM runs under KVM")
    say(f"ready, with Linux {release}")
    return 0
