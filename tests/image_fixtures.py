"""Images to run in. `busybox_image`, `debian_image` and `host_image` each give a name for `Policy(image=...)`.

They are in one store in the test cache, so that each is made once.
"""

import fcntl
import os
import subprocess
import zlib
from pathlib import Path

import pytest
from storage.images.image_files import busybox, program
from support import missing

from kidglove.policy.paths import state_folder
from kidglove.storage.images import image_store as stored_images
from kidglove.storage.images import layout
from kidglove.storage.images.importing import import_archive

_LEFT_OUT = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")]


def _cache():
    folder = Path(os.environ.get("KIDGLOVE_TEST_CACHE") or Path(__file__).parents[1] / "build" / "test-cache")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def imported(name, archive):
    """Put the archive at this path in the current store, unless the name is there. Returns the name."""
    if not layout.named(stored_images.new_name(name)):
        with open(archive, "rb") as file:
            import_archive(stored_images.new_name(name), file, progress=False)
    return name


@pytest.fixture(scope="session")
def busybox_archive(tmp_path_factory):
    """A root filesystem with neither Python nor bash. Its users are root and app."""
    path = tmp_path_factory.mktemp("busybox") / "busybox.tar"
    path.write_bytes(busybox())
    return path


@pytest.fixture(scope="session")
def debian_archive():
    """Debian's smallest root filesystem with apt and adduser, made from the packages of the machine's own release."""
    cache = _cache()
    archive = cache / "debian.tar"
    with open(cache / "debian.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            _bootstrap(cache / "debian-draft.tar").rename(archive)
    return archive


def _bootstrap(archive):
    release = dict(line.partition("=")[::2] for line in Path("/etc/os-release").read_text().splitlines())
    sources = [
        path for path in ("/etc/apt/sources.list.d/debian.sources", "/etc/apt/sources.list") if Path(path).exists()
    ]
    if release["ID"] != "debian" or not sources:
        missing("a Debian host with apt sources")
    argv = [program("mmdebstrap"), "--quiet", "--variant=apt", "--include=adduser", *_LEFT_OUT]
    made = subprocess.run(
        [*argv, release["VERSION_CODENAME"], archive, sources[0]],
        input="",
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"} | _in_memory(),
    )
    if made.returncode:
        missing(f"mmdebstrap failed: {made.stderr[-500:]}")
    archive.chmod(0o644)
    return archive


def _in_memory():
    """Some disks take longer to delete the tree than mmdebstrap takes to make it."""
    room = os.statvfs("/dev/shm")
    return {"TMPDIR": "/dev/shm"} if room.f_bavail * room.f_frsize > 1 << 30 and not room.f_flag & os.ST_NOEXEC else {}


def share_images(state):
    shared = _cache() / f"images-{os.geteuid()}"
    shared.mkdir(0o700, exist_ok=True)
    Path(state, "images").symlink_to(shared)


@pytest.fixture
def image_store(home):
    """The test's store becomes the shared one. Import or build nothing else in it."""
    share_images(state_folder())


@pytest.fixture
def busybox_image(image_store, busybox_archive):
    return imported(f"test-busybox:{zlib.crc32(busybox())}", busybox_archive)


@pytest.fixture
def debian_image(image_store, debian_archive):
    return imported("test-debian", debian_archive)


@pytest.fixture
def host_image(image_store):
    return "host"
