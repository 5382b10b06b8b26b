"""What fuzzing and fault injection have found, each at its smallest, and that the tools for finding more still work."""

import errno
import io
import os
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from faults import soak
from support import attempted, write

from kidglove import KidgloveError, Sandbox, SandboxError
from kidglove.host import sessions, system
from kidglove.storage.changes.pending import Pending
from kidglove.storage.images.importing import import_archive
from kidglove.storage.workspace_store import WorkspaceStore


@contextmanager
def failing(call, code, wanted=lambda path: True):
    """Another thread can take the last descriptor at any moment, so one call can fail though its neighbours do not."""
    real = getattr(os, call)

    def instead(path, *arguments, **options):
        if wanted(str(path)):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, call, instead)
        yield


def test_a_key_that_cannot_be_opened_for_want_of_descriptors_is_not_left_unmasked(sandbox, project):
    write(project / "deploy_key", "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "canary" * 20 + "\n")
    assert attempted(sandbox(project), "cat deploy_key").stdout == ""
    with failing("open", errno.EMFILE, lambda path: path.endswith("deploy_key")), pytest.raises(SandboxError):
        Sandbox(project, review=True)
    box = sandbox(project)
    with failing("open", errno.EMFILE, lambda path: path.startswith("/proc/self/fd/")):
        assert "Too many open files" in attempted(box, "cat deploy_key").stderr


def test_private_settings_are_not_overlooked_for_want_of_descriptors(tmp_path):
    write(tmp_path / "shadow", "").chmod(0o600)
    assert system.private_settings(str(tmp_path)) == [f"{tmp_path}/shadow"]
    with failing("scandir", errno.EMFILE), pytest.raises(OSError):
        system.private_settings(str(tmp_path))


@pytest.mark.timeout(20)
def test_a_session_that_cannot_be_locked_is_not_tried_for_ever():
    with failing("open", errno.EMFILE), pytest.raises(OSError):
        _ = sessions.Session().folder


@pytest.mark.timeout(20)
def test_a_review_that_finds_the_disk_full_leaves_no_lock_to_wait_for(project):
    with failing("mkdir", errno.ENOSPC, lambda path: path.endswith("/changes")), pytest.raises(OSError):
        Pending.open(str(project))
    with WorkspaceStore.of(str(project)) as store:
        assert store.ids() == []


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ({"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}, "a header that makes no sense"),
        ({"GNU.sparse.map": "x"}, "sparse files in an old form"),
        ({"size": "-2048"}, "an impossible size"),
        ({"size": "9" * 30}, "an impossible size"),
    ],
    ids=["no map of holes", "no number", "negative size", "vast size"],
)
def test_an_image_archive_with_a_senseless_header_is_refused_in_words(records, cause):
    member = tarfile.TarInfo("f")
    member.pax_headers = records
    with pytest.raises(KidgloveError, match=cause):
        import_archive("app:latest", io.BytesIO(member.tobuf() + bytes(1024)), progress=False)


def test_the_soak_tells_growth_from_noise():
    samples = [{"leaks": number // 10, "wobbles": number % 3, "warms up": min(number, 9)} for number in range(40)]
    assert soak.growth(samples) == {"leaks": (1, 3)}


def test_each_fuzz_target_holds_for_its_seeds(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "fuzz")
    from targets import TARGETS

    for name, (check, seeds) in TARGETS.items():
        if name not in ("tar", "image", "snapshot"):  # which need the runner's namespace
            for seed in seeds:
                check(seed)
