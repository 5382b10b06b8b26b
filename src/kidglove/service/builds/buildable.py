"""An operator's template as the base of tenants' builds, which may bring an image of their own."""

from kidglove.errors import SandboxError
from kidglove.sandbox.local.accounts import KnownUser
from kidglove.sandbox.local.handle import LocalHandle
from kidglove.service import furnishing
from kidglove.service.templates import Prepared


class Buildable(Prepared):
    def furnish(self, handle: LocalHandle) -> None:
        furnishing.furnish(handle, self._template)

    def is_on_another_image(self, handle: LocalHandle) -> bool:
        image = handle.runtime.origin.image
        return bool(image and self.snapshot and image.id != self.snapshot._image)

    def admit_user(self, handle: LocalHandle) -> None:
        """Before the sandbox's first call. It blocks, since on another image `user` can have another id."""
        user = self.user
        if isinstance(user, KnownUser) and self.is_on_another_image(handle):
            handle.runtime.context.sudoer = None  # Init takes only one, and would be told of the template's just now.
            try:
                account = handle.runtime.account(furnishing.USER)
            except SandboxError:  # The image has no such account.
                return
            if account is None:
                return
            user = KnownUser(furnishing.USER)
            user.account = account
        furnishing.admit(handle, self._template, user)
