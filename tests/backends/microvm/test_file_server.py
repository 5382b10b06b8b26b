"""The file server, fed requests as a VM's kernel would send them, and as a broken one might."""

import errno
import json
import os
import stat
import struct

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import write

from kidglove.backends.microvm.file_server import FileServer
from kidglove.backends.microvm.machine import REPLY, REQUEST
from kidglove.backends.microvm.nodes import ROOT

LOOKUP, FORGET, GETATTR, SETATTR, MKNOD, UNLINK, RENAME, OPEN, READ, OPENDIR, CREATE = (
    1,
    2,
    3,
    4,
    8,
    10,
    12,
    14,
    15,
    27,
    35,
)


class Client:
    def __init__(self, view):
        self.view = os.open(view, os.O_PATH)
        self.server = FileServer(self.view, ["/live"])

    def ask(self, opcode, node, body=b""):
        reply = self.server.answer(REQUEST.pack(REQUEST.size + len(body), opcode, 7, node, 0, 0) + body)
        if reply and (error := -REPLY.unpack_from(reply)[1]):
            raise OSError(error, os.strerror(error))
        return reply[REPLY.size :]

    def find(self, path):
        node = ROOT
        for name in path.split("/"):
            node = struct.unpack_from("<Q", self.ask(LOOKUP, node, name.encode() + b"\0"))[0]
        return node

    def open(self, node, flags=os.O_RDONLY):
        return struct.unpack_from("<Q", self.ask(OPEN, node, struct.pack("<2I", flags, 0)))[0]

    def read(self, file):
        return self.ask(READ, ROOT, struct.pack("<2QI20x", file, 0, 100))

    def refuses(self, *request):
        with pytest.raises(OSError) as caught:
            self.ask(*request)
        return caught.value.errno


@pytest.fixture
def view(tmp_path, outside):
    folder = write(tmp_path / "view/live/f", "inside").parents[1]
    write(folder / "fixed/f", "fixed")
    (folder / "folder-link").symlink_to(outside)
    (folder / "file-link").symlink_to(outside / "f")
    assert (folder / "folder-link/f").read_text() == (folder / "file-link").read_text() == "keep"
    return folder


@pytest.fixture
def client(view):
    made = Client(view)
    yield made
    os.close(made.view)


@pytest.mark.parametrize("name", [b"..", b".", b"", b"../outside", b"/etc", b"live/f"])
def test_a_name_is_one_step_down(client, name):
    assert client.refuses(LOOKUP, ROOT, name + b"\0") == errno.EINVAL
    assert client.refuses(RENAME, ROOT, struct.pack("<Q", ROOT) + b"fixed\0" + name + b"\0") == errno.EINVAL


def test_the_file_server_follows_no_link(client, outside):
    folder, file = client.find("folder-link"), client.find("file-link")
    before = (outside / "f").stat()
    assert client.refuses(LOOKUP, folder, b"f\0") == client.refuses(OPENDIR, folder) == errno.ENOTDIR
    assert client.refuses(UNLINK, folder, b"f\0") == errno.ENOTDIR
    assert client.refuses(OPEN, file, struct.pack("<2I", os.O_WRONLY | os.O_TRUNC, 0)) == errno.EINVAL
    assert client.refuses(CREATE, ROOT, struct.pack("<4I", os.O_WRONLY | os.O_TRUNC, 0o644, 0, 0) + b"file-link\0")
    for mode_or_size in (1, 8):
        assert client.refuses(SETATTR, file, struct.pack("<I84x", mode_or_size))
    client.ask(SETATTR, file, struct.pack("<I84x", 16 | 32))  # its own times
    assert (outside / "f").stat() == before


def test_a_folder_that_became_a_link_leads_nowhere(client, view, outside):
    file = client.find("live/f")
    (view / "live").rename(view / "gone")
    (view / "live").symlink_to(outside)
    assert client.refuses(OPEN, file, bytes(8)) == errno.ESTALE


def test_devices_are_not_made_and_fifos_not_opened(client, view):
    assert client.refuses(MKNOD, ROOT, struct.pack("<4I", stat.S_IFCHR | 0o666, 0x103, 0, 0) + b"d\0") == errno.EPERM
    os.mkfifo(view / "fifo")
    assert client.refuses(OPEN, client.find("fifo"), bytes(8)) == errno.EINVAL


def test_a_new_file_is_opened_though_the_guard_moves_it_aside_at_once(client, view, monkeypatch):
    live, real = client.find("live"), os.open

    def then_moved(name, flags, *arguments, **options):
        descriptor = real(name, flags, *arguments, **options)
        if flags & os.O_CREAT:
            (view / "live/.envrc").rename(view / "live/.envrc.old")
        return descriptor

    monkeypatch.setattr(os, "open", then_moved)
    assert client.ask(CREATE, live, struct.pack("<4I", os.O_WRONLY, 0o644, 0, 0) + b".envrc\0")


def test_only_what_the_host_does_not_change_is_cached(client):
    def seconds(folder, name):
        return struct.unpack_from("<3Q", client.ask(LOOKUP, client.find(folder), name))[2]

    assert seconds("fixed", b"f\0") > 0 and seconds("fixed", b"absent\0") > 0
    assert seconds("live", b"f\0") == 0
    assert client.refuses(LOOKUP, client.find("live"), b"absent\0") == errno.ENOENT


def test_a_forgotten_node_is_dropped(client):
    node = client.find("fixed")
    assert client.find("fixed") == node
    client.ask(FORGET, node, struct.pack("<Q", 1))
    client.ask(GETATTR, node)
    client.ask(FORGET, node, struct.pack("<Q", 1))
    assert client.refuses(GETATTR, node) == errno.ESTALE


def test_open_files_go_on_in_a_copy_of_the_view_even_if_removed(client, tmp_path):
    kept, removed = (client.open(client.find(path)) for path in ("live/f", "fixed/f"))
    client.ask(UNLINK, client.find("fixed"), b"f\0")
    with open(tmp_path / "removed", "w+b") as store:
        nodes, files = json.loads(json.dumps([client.server.nodes.saved(), client.server.files.saved(store.fileno())]))
        other = Client(write(tmp_path / "copy/live/f", "the copy's").parents[1])
        other.server.nodes.restore(nodes)
        other.server.files.restore(files, other.server.nodes, store.fileno())
    assert (other.read(kept), other.read(removed)) == (b"the copy's", b"fixed")


NAMES = st.sampled_from([b"f\0", b"live\0", b"..\0", b"folder-link\0", b"file-link\0", b"../outside/f\0", b"new\0"])
NUMBERS = st.sampled_from([0, 1, 2, 3, 4, 8, 0o1001, 2**32 - 1, 2**64 - 1]).map(lambda n: n.to_bytes(8, "little"))
BODIES = st.lists(st.one_of(NAMES, NUMBERS, st.binary(max_size=8), st.just(bytes(40))), max_size=6).map(b"".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(requests=st.lists(st.tuples(st.integers(0, 50), st.integers(0, 6), BODIES), max_size=20))
def test_any_request_is_answered_and_changes_nothing_outside(client, outside, requests):
    before = (outside / "f").stat()
    for request in [*((LOOKUP, ROOT, name) for name in (b"folder-link\0", b"file-link\0", b"live\0")), *requests]:
        try:
            client.ask(*request)
        except OSError as error:
            assert error.errno in errno.errorcode
    assert (os.listdir(outside), (outside / "f").stat()) == (["f"], before)
