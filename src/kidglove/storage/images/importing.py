"""Bringing an image into the store, from a registry or from a file.

A file is an OCI archive, one from `docker save`, or a root filesystem.
"""

from __future__ import annotations

import io
import json
import os
import posixpath
import shutil
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from kidglove.errors import KidgloveError
from kidglove.storage.images import layout, manifests, reference, unpacking
from kidglove.storage.images.manifests import Blob, Configuration
from kidglove.storage.images.progress import Progress
from kidglove.storage.images.reference import Reference
from kidglove.storage.images.registry import Repository
from kidglove.storage.images.staging import StagingArea
from kidglove.storage.images.unpacking import most_bytes
from kidglove.storage.layers import tar
from kidglove.text import printable

_MOST_MEMBERS = 10_000  # of an image's archive. A root filesystem is told from one by its first few.
_MOST_LINKS = 8
_PIECE = manifests.LARGEST_DOCUMENT + 1
_SYSTEM_NAMES = ("bin", "dev", "etc", "lib", "sbin", "usr", "var")
_NAME_NOTES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


def import_archive(name: str, file: io.BufferedReader, *, progress: bool) -> layout.Stored:
    with Progress(progress) as display, StagingArea() as staging:
        display.say("reading the archive")
        scratch = staging.draft()
        # A copy of our own cannot change between being checked and being used.
        with open(f"{scratch}/given", "x+b") as given:
            shutil.copyfileobj(file, given)
            most = unpacking.most_bytes(given.tell())
        with open(f"{scratch}/given", "rb") as packed:
            digest = _expand(packed, f"{scratch}/plain", most)
        display.say("unpacking the archive")
        with open(f"{scratch}/plain", "rb") as plain:
            archive = _Archive(plain, most)
            if archive.is_image:
                stored = _import_image(archive, name, staging, scratch)
            else:
                stored = _import_root(plain.name, digest, most, staging)
        layout.set_name(name, stored.id)
        return stored


def _expand(packed: io.BufferedReader, path: str, most: int) -> str:
    is_compressed = unpacking.is_compressed(packed)
    packed.seek(0)
    with unpacking.Expanded(packed, most) as source:
        if is_compressed:
            with open(path, "xb") as plain:
                shutil.copyfileobj(source, plain)
            os.unlink(packed.name)
        else:
            os.rename(packed.name, path)
        return source.finish()


def _import_root(path: str, digest: str, most: int, staging: StagingArea) -> layout.Stored:
    image_id = manifests.digest_of(f"root filesystem {digest}".encode()).removeprefix("sha256:")
    return staging.assemble(
        Configuration(image_id, (digest,), (), "", ""), lambda _: unpacking.unpack(staging, path, digest, most)
    )


def _import_image(archive: _Archive, name: str, staging: StagingArea, scratch: str) -> layout.Stored:
    content, layers = _docker_contents(archive, name) if archive.has("manifest.json") else _oci_contents(archive, name)
    configuration = manifests.read_configuration(content, len(layers))

    def provide(position: int) -> None:
        path = layers[position]
        with open(f"{scratch}/layer", "w+b") as copy:
            copy.writelines(archive.pieces(path))
            # The outer archive's compression must not multiply what is allowed.
            most = min(archive.most, unpacking.most_bytes(copy.tell()))
            copy.seek(0)
            if claimed := _digest_in(path):
                manifests.check_file(claimed, copy)
        unpacking.unpack(staging, copy.name, configuration.layers[position], most)

    return staging.assemble(configuration, provide)


def _docker_contents(archive: _Archive, name: str) -> tuple[bytes, list[str]]:
    with manifests.reading("manifest.json"):
        entries = json.loads(archive.document("manifest.json"))
        entry = _the_one(entries, name, lambda each: each.get("RepoTags") or [])
        return archive.document(entry["Config"]), [posixpath.normpath(path) for path in entry["Layers"] or []]


def _oci_contents(archive: _Archive, name: str) -> tuple[bytes, list[str]]:
    def path_of(blob: Blob) -> str:
        return f"blobs/{blob.digest.replace(':', '/')}"

    def fetch(blob: Blob) -> bytes:
        return manifests.check(blob, archive.document(path_of(blob)))

    def names_of(entry: Any) -> list[str]:
        return [text for note, text in (entry.get("annotations") or {}).items() if note in _NAME_NOTES]

    with manifests.reading("index.json"):
        entries = json.loads(archive.document("index.json"))["manifests"]
        images: dict[tuple[str, ...], list[Any]] = {}  # Entries of one name are its platforms.
        for entry in entries:
            images.setdefault(tuple(names_of(entry)), []).append(entry)
        chosen = _the_one(list(images.values()), name, lambda platforms: names_of(platforms[0]))
    manifest = manifests.choose_manifest(json.dumps({"schemaVersion": 2, "manifests": chosen}).encode(), fetch)
    return fetch(manifest.configuration), list(map(path_of, manifest.layers))


def _the_one(images: list[Any], name: str, names_of: Callable[[Any], list[str]]) -> Any:
    """Of several images in an archive, the one that already has the name."""

    def is_named(text: str) -> bool:
        try:
            return text == reference.parse(name).version or str(reference.parse(text)) == name
        except KidgloveError:
            return False

    matching = images if len(images) < 2 else [image for image in images if any(map(is_named, names_of(image)))]
    if images and not matching:
        offered = printable(", ".join(text for image in images for text in names_of(image))[:300])
        raise KidgloveError(f"the archive holds several images: import it under the name of one ({offered})")
    return matching[0]


def _digest_in(path: str) -> str:
    """What a member's name says about its content: blobs/sha256/HEX, HEX.json or sha256:HEX."""
    digest = "sha256:" + path.removeprefix("blobs/sha256/").removeprefix("sha256:").removesuffix(".json")
    return digest if reference.is_digest(digest) else ""


class _Archive:
    """Members are only ever read by name. None is written out under its own."""

    def __init__(self, file: IO[bytes], most: int) -> None:
        self.most = most
        self._file = file
        self._files: dict[str, range] = {}  # where each one's content lies
        self._links: dict[str, str] = {}
        reader, count = tar.Reader(file), 0
        for count, member in enumerate(reader.members(), 1):
            path = posixpath.normpath(member.path).lstrip("/")
            if path.partition("/")[0] in _SYSTEM_NAMES or count > _MOST_MEMBERS:
                self._files, self._links = {}, {}
                break
            self._note(path, member)
            reader.skip(member, file)
        if not count:
            raise KidgloveError("the archive is empty")
        self.is_image = self.has("manifest.json") or self.has("oci-layout") or self.has("index.json")
        if not self.is_image and any(path.startswith("blobs/") or path.endswith("/layer.tar") for path in self._files):
            raise KidgloveError("the image's archive is cut short: it has layers, but no manifest")

    def has(self, path: str) -> bool:
        return path in self._files or path in self._links

    def _note(self, path: str, member: tar.Member) -> None:
        """The last member of a name wins."""
        self._files.pop(path, None)
        self._links.pop(path, None)
        if member.kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
            start = posixpath.dirname(member.path) if member.kind == tarfile.SYMTYPE else ""
            self._links[path] = posixpath.normpath(posixpath.join(start, member.target))
        elif member.kind == tarfile.REGTYPE and member.extents == ((0, member.size),):
            self._files[path] = range(self._file.tell(), self._file.tell() + member.size)

    def pieces(self, path: str) -> Iterator[bytes]:
        """A member's content. One that is no larger than a document comes whole."""
        name = posixpath.normpath(path)
        for _ in range(_MOST_LINKS):  # `docker save` stores a repeated layer as a link.
            name = self._links.get(name, name)
        if (extent := self._files.get(name)) is None:
            shown = printable(path[:200])
            raise KidgloveError(f"the archive lacks {shown}: it is cut short, or is for another platform")
        for offset in extent[::_PIECE]:
            yield os.pread(self._file.fileno(), min(_PIECE, extent.stop - offset), offset)

    def document(self, path: str) -> bytes:
        content = next(self.pieces(path), b"")
        if len(content) > manifests.LARGEST_DOCUMENT:
            raise KidgloveError(f"{printable(path[:200])} in the archive is larger than a manifest can be")
        claimed = _digest_in(path)
        return manifests.check(Blob(claimed, len(content)), content) if claimed else content


def pull(wanted: Reference, *, progress: bool) -> layout.Stored:
    with Progress(progress) as display, StagingArea() as staging:
        display.say(f"pulling {wanted}")
        repository = Repository(wanted)
        manifest = manifests.choose_manifest(repository.top_manifest(), repository.manifest)
        content = repository.configuration(manifest.configuration)
        configuration = manifests.read_configuration(content, len(manifest.layers))

        def provide(position: int) -> None:
            blob = manifest.layers[position]
            which = f"layer {position + 1} of {len(manifest.layers)} of {wanted}"
            path = f"{layout.folder('downloads')}/{blob.digest.removeprefix('sha256:')}"
            with staging.alone(f"download-{blob.digest}"):
                repository.download(blob, path, lambda done: display.count(which, done, blob.size))
                display.say(f"unpacking {which}")
                unpacking.unpack(staging, path, configuration.layers[position], most_bytes(os.path.getsize(path)))
                os.unlink(path)

        stored = staging.assemble(configuration, provide)
        layout.set_name(str(wanted), stored.id)
        return stored
