"""Lets a platform replace a function by a faster variant, chosen when the program is lowered."""

from collections.abc import Callable
from typing import Literal

from jaxops._base.opaque import Opaque
from jaxops._base.types import Function

Platform = Literal["cpu", "gpu", "tpu"]


class Dispatched(Opaque):
    """An opaque function that may have variants. Use the class as a decorator."""

    def __init__(self, plain: Function) -> None:
        super().__init__(plain)
        self.variants: dict[str, Function] = {}

    def variant(self, *platforms: Platform) -> Callable[[Function], Function]:
        """Registers a function that these platforms run in the place of `self.plain`.

        It takes the same arguments and returns the same results, up to rounding. It may call
        `self.plain`, and is never differentiated.
        """

        def register(f: Function) -> Function:
            self.variants.update(dict.fromkeys(platforms, f))
            return f

        return register

    def replacement(self, platform: str, exporting: bool) -> Function | None:
        return self.variants.get(platform)
