"""Getting a kernel for the VM: from Debian's package, or from files that the user names."""

from __future__ import annotations

import ctypes
import glob
import hashlib
import json
import lzma
import os
import re
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kidglove.backends.microvm import kernel_store
from kidglove.errors import KidgloveError
from kidglove.text import printable

PACKAGE = "linux-image-cloud-amd64"
_WANTED = ("fuse", "virtio_console", "virtio_mmio", "virtio_pci", "vmw_vsock_virtio_transport", "unix", "ipv6")
_ELF = b"\x7fELF"
_LZ4, _LZ4_BLOCK = b"\x02\x21\x4c\x18", 8 << 20
_LARGEST = 1 << 30
_NAME_A_KERNEL = f"or name a kernel: `kidglove vm prepare --kernel FILE`, where FILE can be Debian's {PACKAGE}"


@contextmanager
def installed(named: str | None, modules: str | None, tell: Callable[[str], None]) -> Iterator[str]:
    """Yields the kernel's release. If the block fails, the kernel that was there comes back."""
    with tempfile.TemporaryDirectory(dir=kernel_store.folder(), prefix="draft-") as draft:
        source = _download(draft, tell) if named is None else Path(named)
        try:
            if _read(source, 8) == b"!<arch>\n":
                tell(f"unpacking {printable(source.name)}")
                source, packaged = _unpack(source, f"{draft}/package")
                modules = modules or packaged
            tell("decompressing the kernel")
            program = extract(_read(source), source.name)
            release = _release(program)
            chosen = choose_modules(Path(modules or f"/lib/modules/{release}"), is_named=modules is not None)
        except OSError as error:
            raise KidgloveError(printable(f"cannot read {error.filename or source}: {error.strerror}")) from None
        digest = hashlib.sha256(b"".join([program, *chosen.values()])).hexdigest()[:16]
        ready = Path(draft, "kernel")
        ready.mkdir()
        (ready / "vmlinux").write_bytes(program)
        for position, (name, content) in enumerate(chosen.items()):
            (ready / f"{position:02}-{name}.ko").write_bytes(content)
        (ready / "kernel.json").write_text(json.dumps({"release": release, "digest": digest}))
        earlier = Path(draft, "earlier")
        _swap(ready, earlier)
        try:
            yield release
        except BaseException:
            _swap(earlier, ready)
            raise


def _swap(incoming: Path, outgoing: Path) -> None:
    current = Path(kernel_store.kernel_folder())
    with kernel_store.locked():
        for source, target in ((current, outgoing), (incoming, current)):
            if source.exists():
                source.rename(target)


def _read(path: Path, most: int = _LARGEST) -> bytes:
    if path.exists() and not path.is_file():
        raise KidgloveError(f"{printable(str(path))} is not a file")
    with open(path, "rb") as file:
        return file.read(min(most, path.stat().st_size))


def _output(argv: list[str], fix: str, cwd: str | None = None, given: bytes = b"") -> bytes:
    try:
        done = subprocess.run(argv, cwd=cwd, input=given, capture_output=True, env=os.environ | {"LC_ALL": "C"})
    except FileNotFoundError:
        raise KidgloveError(f"{argv[0]} is not installed: install it, {fix}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise KidgloveError(f"{argv[0]} failed ({printable(said)}): mend that, {fix}")
    return done.stdout


def _download(folder: str, tell: Callable[[str], None]) -> Path:
    """apt checks the package against the archive's signature, and needs no root for this."""
    listed = _output(["apt-cache", "depends", PACKAGE], _NAME_A_KERNEL).decode()
    found = re.search(r"Depends: (linux-image-\d\S+)", listed)
    if not found:
        raise KidgloveError(f"apt does not know {PACKAGE}: run `apt-get update`, {_NAME_A_KERNEL}")
    tell(f"downloading {found[1]}")
    _output(["apt-get", "download", found[1]], _NAME_A_KERNEL, cwd=folder)
    return next(Path(folder).glob("*.deb"))


def _unpack(package: Path, folder: str) -> tuple[Path, str | None]:
    _output(
        ["dpkg-deb", "-x", str(package.absolute()), folder], "or unpack the package and give --kernel and --modules"
    )
    kernels = glob.glob("boot/vmlinuz-*", root_dir=folder)
    if len(kernels) != 1:
        raise KidgloveError(f"{printable(package.name)} holds no kernel: name the package that {PACKAGE} depends on")
    modules = glob.glob("**/lib/modules/*", root_dir=folder, recursive=True)
    return Path(folder, kernels[0]), f"{folder}/{modules[0]}" if modules else None


def extract(image: bytes, name: str) -> bytes:
    """The ELF program in a bzImage. Firecracker needs that, and an emulated kernel takes seconds to unpack itself."""
    if image[0x202:0x206] == b"HdrS":
        start = (image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little")
        size = int.from_bytes(image[0x24C:0x250], "little")
        image = _decompress(image[start : start + size], name, trailer=4)
    if not image.startswith(_ELF) or image[18:20] != b"\x3e\0":
        raise KidgloveError(f"{printable(name)} is not an x86-64 kernel: name a vmlinuz, a vmlinux or a Debian package")
    return image


def _decompress(data: bytes, name: str, trailer: int = 0) -> bytes:
    """`trailer`: how many bytes follow a stream that does not mark its own end."""
    try:
        if data.startswith(b"\xfd7zXZ"):
            return lzma.LZMADecompressor().decompress(data, _LARGEST)
        if data.startswith(b"\x1f\x8b"):
            return zlib.decompressobj(31).decompress(data, _LARGEST)
    except (lzma.LZMAError, zlib.error):
        raise KidgloveError(f"{printable(name)} is damaged: fetch it again") from None
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return _output(["zstd", "-dc"], "or name an uncompressed kernel", given=data[: len(data) - trailer])
    return _undo_lz4(data[: len(data) - trailer], name) if data.startswith(_LZ4) else data


def _undo_lz4(data: bytes, name: str) -> bytes:
    """The legacy format, by the library that apt and systemd bring."""
    try:
        library = ctypes.CDLL("liblz4.so.1")
    except OSError:
        raise KidgloveError(f"{printable(name)} is compressed with LZ4: install liblz4") from None
    room = ctypes.create_string_buffer(_LZ4_BLOCK)
    blocks: list[bytes] = []
    at = len(_LZ4)
    while at < len(data):
        block = data[at + 4 : at + 4 + int.from_bytes(data[at : at + 4], "little")]
        size = library.LZ4_decompress_safe(block, room, len(block), _LZ4_BLOCK)
        if size < 0 or len(blocks) * _LZ4_BLOCK > _LARGEST:
            raise KidgloveError(f"{printable(name)} is damaged: fetch it again")
        blocks.append(ctypes.string_at(room, size))
        at += 4 + len(block)
    return b"".join(blocks)


def _release(program: bytes) -> str:
    found = re.search(rb"Linux version (\d[\w.+~-]*) ", program)
    if not found:
        raise KidgloveError("that program is not a Linux kernel: name a vmlinuz, a vmlinux or a Debian package")
    return found[1].decode()


def choose_modules(folder: Path, *, is_named: bool) -> dict[str, bytes]:
    """Those that the VM uses, each after what it depends on. One that is absent is taken to be built in."""
    if is_named and not folder.is_dir():
        raise KidgloveError(f"{printable(str(folder))} is not a folder: --modules names one like /lib/modules/RELEASE")
    files = {path.name.partition(".")[0].replace("-", "_"): path for path in folder.rglob("*.ko*")}
    chosen: dict[str, bytes] = {}
    seen = set()

    def add(name: str) -> None:
        if name in files and name not in seen:
            seen.add(name)
            content = _decompress(_read(files[name]), files[name].name)
            depends = re.search(rb"\0depends=([\w,-]*)", content)
            for other in depends[1].decode().split(",") if depends else ():
                add(other.replace("-", "_"))
            chosen[name] = content

    for name in _WANTED:
        add(name)
    return chosen
