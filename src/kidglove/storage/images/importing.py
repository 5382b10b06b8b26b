"""Bringing an image into the store from a file: an OCI archive, one from `docker save`, or a root filesystem."""

from __future__ import annotations

import io
import json
import os
import posixpath
import shutil
import tarfile
from collections.abc import Callable
from typing import IO, Any

from kidglove.errors import KidgloveError
from kidglove.storage.images import compression, layout, manifests, reference
from kidglove.storage.images.manifests import Blob, Configuration
from kidglove.storage.images.progress import Progress
from kidglove.storage.images.staging import StagingArea
from kidglove.text import printable

_MOST_MEMBERS = 10_000  # of an image's archive. A root filesystem is told from one by its first few.
_MOST_LINKS = 8
_FARTHEST = 1 << 40  # beyond any archive, and within what can be sought
_SYSTEM_NAMES = ("bin", "dev", "etc", "lib", "sbin", "usr", "var")
_NAME_NOTES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


def import_archive(name: str, file: io.BufferedReader, *, progress: bool) -> layout.Stored:
    with Progress(progress) as display, StagingArea() as workshop:
        display.say("reading the archive")
        scratch = workshop.draft()
        # A copy of our own cannot change between being checked and being used.
        with open(f"{scratch}/given", "x+b") as given:
            shutil.copyfileobj(file, given)
            most = compression.most_bytes(given.tell())
        with open(f"{scratch}/given", "rb") as packed:
            digest = _expand(packed, f"{scratch}/plain", most)
        display.say("unpacking the archive")
        with open(f"{scratch}/plain", "rb") as plain:
            try:
                archive = _Archive(plain, most)
                if archive.is_image:
                    stored = _import_image(archive, name, workshop, scratch)
                else:
                    stored = _import_root(plain.name, digest, most, workshop)
            except (tarfile.TarError, RecursionError) as error:
                raise KidgloveError(f"the file is cut short, or no tar archive ({printable(str(error))})") from None
        layout.set_name(name, stored.id)
        return stored


def _expand(packed: io.BufferedReader, path: str, most: int) -> str:
    is_compressed = compression.is_compressed(packed)
    packed.seek(0)
    with compression.Expanded(packed, most) as source:
        if is_compressed:
            with open(path, "xb") as plain:
                shutil.copyfileobj(source, plain)
            os.unlink(packed.name)
        else:
            os.rename(packed.name, path)
        return source.finish()


def _import_root(path: str, digest: str, most: int, workshop: StagingArea) -> layout.Stored:
    image_id = manifests.digest_of(f"root filesystem {digest}".encode()).removeprefix("sha256:")
    return workshop.assemble(
        Configuration(image_id, (digest,), (), "", ""), lambda _: workshop.unpack(path, digest, most)
    )


def _import_image(archive: _Archive, name: str, workshop: StagingArea, scratch: str) -> layout.Stored:
    content, layers = _docker_contents(archive, name) if archive.has("manifest.json") else _oci_contents(archive, name)
    configuration = manifests.read_configuration(content, len(layers))

    def provide(position: int) -> None:
        path = layers[position]
        with archive.open(path) as member, open(f"{scratch}/layer", "w+b") as copy:
            shutil.copyfileobj(member, copy)
            # The outer archive's compression must not multiply what is allowed.
            most = min(archive.most, compression.most_bytes(copy.tell()))
            copy.seek(0)
            if claimed := _digest_in(path):
                manifests.check_file(claimed, copy)
        workshop.unpack(copy.name, configuration.layers[position], most)

    return workshop.assemble(configuration, provide)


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


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """`tarfile` would read a long name or extended header of any size into memory."""
        if self.type in b"xXgLK" and not 0 <= self.size <= manifests.LARGEST_DOCUMENT:
            raise tarfile.ReadError("a header is too large")
        try:
            member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        except (ValueError, IndexError, tarfile.HeaderError):  # It lets two out, and takes the third for the end.
            raise tarfile.ReadError("a header makes no sense") from None
        if member.size < 0 or not self.offset < archive.offset <= _FARTHEST:
            raise tarfile.ReadError("a member has an impossible size")
        return member


class _Archive:
    """Members are only ever read by name. None is written out under its own."""

    def __init__(self, file: IO[bytes], most: int) -> None:
        self.most = most
        self._tar = tarfile.TarFile(fileobj=file, tarinfo=_Header)
        self._members: dict[str, tarfile.TarInfo] = {}
        for count, member in enumerate(self._tar):
            path = posixpath.normpath(member.name).lstrip("/")
            if path.partition("/")[0] in _SYSTEM_NAMES or count > _MOST_MEMBERS:
                self._members.clear()
                break
            self._members[path] = member
        if next(iter(self._tar), None) is None:
            raise KidgloveError("the archive is empty")
        self.is_image = self.has("manifest.json") or self.has("oci-layout") or self.has("index.json")
        if not self.is_image and any(
            path.startswith("blobs/") or path.endswith("/layer.tar") for path in self._members
        ):
            raise KidgloveError("the image's archive is cut short: it has layers, but no manifest")

    def has(self, path: str) -> bool:
        return path in self._members

    def open(self, path: str) -> IO[bytes]:
        member = self._members.get(posixpath.normpath(path))
        for _ in range(_MOST_LINKS):  # `docker save` stores a repeated layer as a link.
            if member and (member.issym() or member.islnk()):
                start = posixpath.dirname(member.name) if member.issym() else ""
                member = self._members.get(posixpath.normpath(posixpath.join(start, member.linkname)))
        if member and member.isreg() and not member.issparse() and (content := self._tar.extractfile(member)):
            return content
        raise KidgloveError(f"the archive lacks {printable(path[:200])}: it is cut short, or is for another platform")

    def document(self, path: str) -> bytes:
        with self.open(path) as member:
            content = member.read(manifests.LARGEST_DOCUMENT + 1)
        if len(content) > manifests.LARGEST_DOCUMENT:
            raise KidgloveError(f"{printable(path[:200])} in the archive is larger than a manifest can be")
        claimed = _digest_in(path)
        return manifests.check(Blob(claimed, len(content)), content) if claimed else content
