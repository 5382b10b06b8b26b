"""Whose an image's files are on disk. Images unpacked in one way are never used in the other."""

from kidglove.storage.layers.ids import why_one_user

SEVERAL_IDS = "several-ids"  # the archive's own owners: as they are for root, or as the user's subordinate ids
ONE_ID = "one-id"  # all are the user's


def ownership() -> str:
    return ONE_ID if why_one_user() else SEVERAL_IDS
